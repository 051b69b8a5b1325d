"""This package holds the life of a job: submit, follow, fetch, cancel and remove."""
