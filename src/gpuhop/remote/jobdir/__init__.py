"""This package reads and writes the job folder: its names, formats, claims, snapshots and state."""
