"""These functions read the limits that this process's control groups, of version 1 or 2, put on it."""

import contextlib
import os
from typing import Dict, Iterator, List, NamedTuple

from .files import read_bytes

ROOT = "/sys/fs/cgroup"
MEMBERSHIPS = "/proc/self/cgroup"

# In version 1, and in version 2.
_MEMORY_LIMITS = ("memory.limit_in_bytes", "memory.max")
_UNRECLAIMABLE = ("total_rss", "total_shmem"), ("anon", "shmem")


class MemoryLimit(NamedTuple):
    """This is one group's limit, and how much of it is held by what the kernel cannot drop. Both are in bytes."""

    limit: int
    used: int


def own_folders(controller: str) -> List[str]:
    """Return this process's own group for a controller: that of version 1 if there is one, then that of version 2."""
    try:
        rows = [line.split(":", 2) for line in os.fsdecode(read_bytes(MEMBERSHIPS)).splitlines()]
    except OSError:
        return []
    of_v1 = [f"{ROOT}/{controller}{path}" for _, kinds, path in rows if controller in kinds.split(",")]
    return [folder.rstrip("/") for folder in of_v1 + [ROOT + path for _, kinds, path in rows if not kinds]]


def memory_limits() -> Iterator[MemoryLimit]:
    for folder in _enclosing_folders("memory"):
        for name, kinds in zip(_MEMORY_LIMITS, _UNRECLAIMABLE):
            with contextlib.suppress(OSError, ValueError):  # No limit reads as "max".
                limit, statistics = int(read_bytes(f"{folder}/{name}")), _statistics(f"{folder}/memory.stat")
                yield MemoryLimit(limit, sum(statistics.get(kind, 0) for kind in kinds))


def cpu_limits() -> Iterator[float]:
    """Yield each quota, in cores."""
    for folder in _enclosing_folders("cpu"):
        for names in (["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"]):
            with contextlib.suppress(OSError, ValueError):  # No quota reads as -1, or as "max".
                quota, period = (int(word) for name in names for word in read_bytes(f"{folder}/{name}").split())
                if quota > 0:
                    yield quota / period


def _enclosing_folders(controller: str) -> Iterator[str]:
    """Yield the own groups and all above them. Slurm limits a job higher up, and a container sees only the top."""
    for folder in own_folders(controller):
        while folder.startswith(ROOT):
            yield folder
            folder = os.path.dirname(folder)


def _statistics(path: str) -> Dict[str, int]:
    return {name: int(value) for name, value in map(str.split, read_bytes(path).decode().splitlines())}
