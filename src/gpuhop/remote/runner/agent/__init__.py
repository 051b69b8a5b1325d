"""An agent owns one node's slots and processes."""
