"""This package reads Slurm batch scripts, and provides the commands that they call where there is no Slurm."""
