"""This package finds the cause of a failure in a log. It travels, so that a notification can name the cause."""
