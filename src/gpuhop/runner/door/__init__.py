"""The way into a running job: a socket that only its owner can use, and what serves it."""
