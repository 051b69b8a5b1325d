"""RunPod, through its REST API and direct SSH."""
