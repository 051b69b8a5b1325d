"""This package turns a Slurm batch script into the options, tasks and checks of a job."""
