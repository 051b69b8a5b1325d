"""`--per-gpu auto` finds out how many tasks to run on each GPU. Nothing here does I/O or reads a clock."""
