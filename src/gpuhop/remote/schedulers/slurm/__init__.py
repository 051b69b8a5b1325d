"""This package supports Slurm."""
