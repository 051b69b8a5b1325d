"""This package finds faults in data, code and environment, on the machine where the files are."""
