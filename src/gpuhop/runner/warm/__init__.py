"""`--warm`: have a fork server start the tasks that are plain Python commands."""
