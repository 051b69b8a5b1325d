"""This package reads, summarises and compares profiler traces for `gpuhop trace`."""
