"""`gpus` asks every target for its free GPUs, queues and prices through this package."""
