"""Build an image for a target, and push it."""
