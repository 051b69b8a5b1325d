"""`why` explains a failure, and `env` compares environments, through this package."""
