"""This package defines jobs, targets, options and units as data. It does no I/O."""
