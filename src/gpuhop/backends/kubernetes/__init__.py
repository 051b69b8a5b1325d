"""Kubernetes, through the user's own `kubectl`."""
