"""`image` builds a container image for a target, and pushes it, through this package."""
