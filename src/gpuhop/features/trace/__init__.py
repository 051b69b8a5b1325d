"""`trace` reads, sums up and compares profiler traces through this package."""
