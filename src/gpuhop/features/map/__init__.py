"""`gpuhop.map` pickles calls and collects their results through this package."""
