"""This package turns options into a checked `Draft` of a job."""
