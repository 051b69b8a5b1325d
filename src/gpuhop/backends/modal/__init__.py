"""This backend runs jobs on Modal, through its SDK."""
