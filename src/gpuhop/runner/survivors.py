"""End what dead starts left running on this node."""

import os
from typing import List, Set

from ..formats import paths
from ..formats.errors import GpuhopError
from . import processes, starts
from .gpus.mps import Daemon

START_VARIABLE = "GPUHOP_START"


def owner_name(job_id: str, start: str) -> str:
    """The value of START_VARIABLE in every process of a start."""
    return f"{job_id}/{start}"


def end_survivors(folder: str, names: List[str], grace: float) -> None:
    """Call this only while no start of the shard runs tasks."""
    for name in names:
        if not starts.has_ended(folder, name):
            _end(folder, owner_name(os.path.basename(folder), name), grace)


def _end(folder: str, owner: str, grace: float) -> None:
    logs = os.path.join(os.path.realpath(folder), paths.LOGS, "")

    def find() -> Set[int]:
        return processes.marked({START_VARIABLE: owner}, logs)

    daemons = Daemon.left_by(owner)
    for daemon in daemons:
        daemon.detach_clients(find())
    stuck = processes.end_all(find, grace)
    for daemon in daemons:
        daemon.stop()
    if stuck:
        pids = ", ".join(map(str, stuck))
        raise GpuhopError(f"processes of the former start outlive even KILL: {pids}. A GPU or a disk may be hung")
