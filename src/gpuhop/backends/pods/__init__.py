"""This package holds what is shared by the backends whose jobs run in pods."""
