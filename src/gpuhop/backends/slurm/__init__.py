"""Slurm, on this machine or behind an SSH login."""
