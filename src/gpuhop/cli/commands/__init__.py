"""Each module is one command, or a few that belong together."""
