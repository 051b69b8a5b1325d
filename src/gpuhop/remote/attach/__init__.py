"""This package runs commands and forwards ports inside a running job, through a socket that only its owner can use."""
