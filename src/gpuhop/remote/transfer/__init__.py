"""This package transfers files with checksums, and resumes after an interruption."""
