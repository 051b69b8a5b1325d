"""The job's own Python runs this package, to make the calls of a `map` or an `Executor`."""
