"""This package serves the client's calls on a target, and answers questions about the machine."""
