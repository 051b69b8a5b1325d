"""This package checks and updates the project's git repository for `gpuhop repo`, using the user's own `git`."""
