"""This package runs in the job's own Python. It is imported under `_gpuhop`, which no module of the job can shadow."""
