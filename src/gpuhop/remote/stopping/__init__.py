"""This package stops a task's processes so that each of its programs can save."""
