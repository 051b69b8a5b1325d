"""This package builds a container image for a target, and pushes it, for `gpuhop image`."""
