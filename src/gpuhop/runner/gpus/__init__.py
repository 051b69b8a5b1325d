"""Which GPUs and cores a node has, and who may use them."""
