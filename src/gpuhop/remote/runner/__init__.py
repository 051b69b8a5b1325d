"""The runner is the program beside the GPUs: a coordinator, and an agent on each node."""
