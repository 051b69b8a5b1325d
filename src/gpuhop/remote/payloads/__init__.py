"""What the job's own Python runs. It is imported there as `_gpuhop`, which no module of the job's can shadow."""
