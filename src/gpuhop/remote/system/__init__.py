"""This package wraps the operating system: files, processes, the event loop, pipes and errors."""
