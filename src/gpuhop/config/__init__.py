"""This package finds and reads config files."""
