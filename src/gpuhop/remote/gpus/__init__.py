"""This package finds a node's GPUs and cores, locks them, and runs MPS."""
