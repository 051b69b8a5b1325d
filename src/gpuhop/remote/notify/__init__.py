"""This package carries out `--notify` and `--on-end`, for a runner or for a client."""
