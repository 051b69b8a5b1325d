"""This package supports Slurm."""

from .scheduler import SCHEDULER as SCHEDULER
