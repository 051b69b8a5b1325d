"""This package explains failures for `gpuhop why`, and compares environments for `gpuhop env`."""
