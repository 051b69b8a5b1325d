"""This package implements `--profile` inside a Python that has imported PyTorch."""
