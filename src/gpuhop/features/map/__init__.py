"""`gpuhop.map` and `gpuhop.Executor` pickle calls and collect their results through this package."""
