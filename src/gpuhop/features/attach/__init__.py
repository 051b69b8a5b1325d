"""`shell`, `forward`, `--ssh` and `--sync` connect to a running job through this package."""
