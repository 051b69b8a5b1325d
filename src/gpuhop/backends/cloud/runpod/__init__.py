"""RunPod is a provider, reached through its REST API."""
