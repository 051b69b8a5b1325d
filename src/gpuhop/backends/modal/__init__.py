"""Modal, through its SDK."""
