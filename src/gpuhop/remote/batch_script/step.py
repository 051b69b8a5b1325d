"""This module reads the command line of an `srun` that runs without Slurm, and refuses what it could not honour."""

from typing import List, NamedTuple, Optional, Sequence

from ..system.errors import GpuhopError
from . import options, request, values
from .directives import Directives

_HONOURED = """
    chdir=/D cpus-per-task=/c error=/e export= gpu-bind= gpus=/G gpus-per-node= gpus-per-task= gres=
    kill-on-bad-exit?/K label/l mpi= nodes=/N ntasks=/n ntasks-per-node= open-mode= output=/o overlap? tasks-per-node=
    time=/t wait=/W
"""
# On one machine, these change nothing but speed or Slurm's own records.
_WITHOUT_EFFECT = """
    account=/A comment= constraint=/C cpu-bind= cpu_bind= cpu-freq= cpus-per-gpu= distribution=/m exact exclusive?
    gres-flags= hint= job-name=/J jobid= mem= mem-bind= mem-per-cpu= mem-per-gpu= nodelist=/w ntasks-per-core=
    overcommit/O oversubscribe/s partition=/p preserve-env/E qos=/q quiet/Q threads-per-core= unbuffered/u verbose/v
    whole
"""
_SRUN = options.table(_HONOURED + _WITHOUT_EFFECT)


class Step(NamedTuple):
    """A step is one call of `srun`."""

    options: Directives
    command: List[str]

    def number(self, name: str) -> Optional[int]:
        return request.value(self.options, name, values.count)


def parse(arguments: Sequence[str]) -> Step:
    """Return the step. Raise GpuhopError, with the option's name, for one that needs Slurm."""
    pairs, command = options.parse(arguments, _SRUN)
    for name, value in pairs:
        if _SRUN.value_of(name) is None:
            raise GpuhopError(f"srun's --{name} is not supported")
        is_known = "$" not in (value or "")  # The client reads the script before any variable has a value.
        if name == "nodes" and is_known and (request.value({name: value}, name, values.least_nodes) or 1) > 1:
            raise GpuhopError(f"srun's --nodes={value} needs several machines")
        if name == "gpu-bind" and is_known and not any(word in (value or "") for word in ("none", "closest")):
            raise GpuhopError(f"srun's --gpu-bind={value} is not supported")
    if ":" in command[:1]:
        raise GpuhopError("a heterogeneous srun is not supported")
    return Step(dict(pairs), command)


def check_ranks(step: Step, ranks: int) -> None:
    """Refuse an MPI plugin for several ranks, each of which would take itself for the only one."""
    if ranks > 1 and step.options.get("mpi") not in (None, "none"):
        raise GpuhopError(f"srun's --mpi={step.options['mpi']} is not supported for several tasks. Use mpirun")
