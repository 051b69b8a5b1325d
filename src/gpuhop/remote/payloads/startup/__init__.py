"""With --profile this folder is first on a task's PYTHONPATH, so it must hold nothing else that can be imported."""
