"""This module counts the processes that the kernel has killed for lack of memory, and blames tasks for them."""

import os
import re
import signal
from typing import Callable, List, Optional

from ...system.files import read_bytes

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
    try:
        rows = [line.split(":", 2) for line in os.fsdecode(read_bytes("/proc/self/cgroup")).splitlines()]
    except OSError:
        return []
    v1_files = [f"/sys/fs/cgroup/memory{path}/memory.oom_control" for _, kinds, path in rows if kinds == "memory"]
    v2_files = [f"/sys/fs/cgroup{path}/memory.events" for _, kinds, path in rows if not kinds]
    if "KUBERNETES_SERVICE_HOST" in os.environ:  # A container sees its own cgroup at the top.
        return ["/sys/fs/cgroup/memory/memory.oom_control", "/sys/fs/cgroup/memory.events"]
    # Any other cgroup holds other programs too, and its count says nothing.
    return [path for path in v1_files + v2_files if "/job_" in path or "slurm" in path]
