"""The fork server of `--warm` imports libraries once and forks each task."""
