"""This backend runs jobs on Kubernetes, through the user's own `kubectl`."""
