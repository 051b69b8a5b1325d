"""This module counts the processes that the kernel has killed for lack of memory, and blames tasks for them."""

import os
import re
import signal
from typing import Callable, List, Optional

from ...system import cgroups

_KILLED = 128 + signal.SIGKILL


class OomBlame:
    """This tells which tasks ran out of memory. The kernel counts kills only for the whole job."""

    def __init__(self) -> None:
        self._counter = _OomCounter()
        self._explained = self._counter.kills()
        self._started = 0

    @property
    def has_unexplained_kills(self) -> bool:
        return self._counter.kills() > self._explained

    def kills(self) -> int:
        return self._counter.kills()

    def watch(self, kills_before: int, is_alone: bool) -> Callable[[int], bool]:
        """Note a task's start. Return a function that tells, from its exit code, whether it ran out of memory."""
        self._started += 1
        ordinal = self._started

        def is_to_blame(code: int) -> bool:
            kills = self._counter.kills() - kills_before
            if kills > 0 and (code == _KILLED or (is_alone and ordinal == self._started)):
                self._explained += kills
                return True
            return False

        return is_to_blame


class _OomCounter:
    """This reads the count of OOM kills in the job's cgroup.

    The count is always 0 where the cgroup cannot be read. Then only the scheduler can report such a kill.
    """

    def __init__(self) -> None:
        self._fd: Optional[int] = None
        for path in _candidates():
            if os.access(path, os.R_OK):
                self._fd = os.open(path, os.O_RDONLY)
                break

    def kills(self) -> int:
        if self._fd is None:
            return 0
        try:
            found = re.search(rb"^oom_kill (\d+)", os.pread(self._fd, 512, 0), re.M)
        except OSError:
            return 0
        return int(found.group(1)) if found else 0


def _candidates() -> List[str]:
    """Return the files of cgroup v1 and v2 that may hold this job's count."""
    if "KUBERNETES_SERVICE_HOST" in os.environ:  # A container sees its own cgroup at the top.
        return [f"{cgroups.ROOT}/memory/memory.oom_control", f"{cgroups.ROOT}/memory.events"]
    # Any other cgroup holds other programs too, and its count says nothing.
    folders = [folder for folder in cgroups.own_folders("memory") if "/job_" in folder or "slurm" in folder]
    return [f"{folder}/{name}" for folder in folders for name in ("memory.oom_control", "memory.events")]
