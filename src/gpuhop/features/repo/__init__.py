"""`repo` checks and updates the project's git repository, through the user's own `git`."""
