"""Find the faults that a second's look can catch. Runs where the files are, so it needs only the standard library."""
