"""These functions find and end the processes that dead starts left running on this node."""

import os
from typing import List, Set

from ..containers import runtime_commands
from ..gpus.mps import Daemon
from ..jobdir import starts
from ..jobdir.spec import Settings
from ..stopping import shutdown
from ..system import processes
from ..system.errors import GpuhopError

START_VARIABLE = "GPUHOP_START"


def owner_name(job_id: str, start: str) -> str:
    """Return the value of START_VARIABLE in every process of a start. It is also part of the start's names in /tmp."""
    return f"{job_id}-{start}"


def open_marker_file(owner: str) -> List[int]:
    """Open a deleted file for tasks to inherit, and return its descriptor in a list that is empty on failure.

    It identifies a task's process even if that clears its environment.
    """
    path = _marker_file_path(owner) + os.urandom(4).hex()
    try:
        fd = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
    except OSError:
        return []
    return [fd]


def _marker_file_path(owner: str) -> str:
    return f"/tmp/gpuhop-badge-{owner}-"


def end_orphans(folder: str, names: List[str], settings: Settings) -> None:
    """End what is left of those of the named starts that recorded no end.

    Call this only while no start of the shard runs tasks.
    """
    for name in names:
        if not starts.has_ended(folder, name):
            _end(owner_name(os.path.basename(folder), name), settings.grace, settings.container or "")


def _end(owner: str, grace: float, runtime: str) -> None:
    """End one start's processes, MPS daemons and containers. Raise if a process outlives KILL."""

    def find() -> Set[int]:
        return processes.marked({START_VARIABLE: owner}, marker_file=_marker_file_path(owner))

    daemons = Daemon.left_by(owner)

    def detach(pids: Set[int]) -> None:
        for daemon in daemons:
            daemon.detach_clients(pids)

    stuck = shutdown.end_all(shutdown.Target(find, before_kill=detach), grace)
    for daemon in daemons:
        daemon.stop()
    runtime_commands.remove(runtime, [runtime_commands.start_label(owner)])
    if stuck:
        pids = ", ".join(map(str, stuck))
        raise GpuhopError(f"processes of the former start outlive even KILL: {pids}. A GPU or a disk may be hung")
