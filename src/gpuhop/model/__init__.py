"""Jobs, targets, options and units: data, and no I/O."""
