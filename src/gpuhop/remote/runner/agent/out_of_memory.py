"""This module tells from a task's ending, and from the end of its output, whether it ran out of memory."""

import contextlib
import re
import signal
from typing import Iterable, Optional

from ...jobdir import reading
from ...jobdir.packing import Limit
from ..messages import TaskEnded

_TAIL_BYTES = 1 << 16
_LIMITS = {"cuda-oom": Limit.GPU_MEMORY, "host-oom": Limit.HOST_MEMORY, "shm-too-small": Limit.HOST_MEMORY}
_WORTH_A_LOOK = re.compile(rb"out ?of ?memory|resource.exhausted|alloc_failed|memoryerror|\bkilled\b")


def find(ended: TaskEnded, log: str, error_files: Iterable[str]) -> Optional[Limit]:
    """Return the memory that a task lacked, if any. `error_files` are those to which it has redirected its errors.

    Exit code 0 clears no task, since a shell script goes on after one of its programs has crashed.
    """
    if ended.outcome == "oom":
        return Limit.HOST_MEMORY
    if ended.outcome == "succeeded":
        tail = _tail(log)
        return _diagnose(tail, has_failed=False) if _WORTH_A_LOOK.search(tail.lower()) else None
    if ended.outcome != "failed" or ended.cause:
        return None
    for path in [log, *sorted(error_files)]:
        limit = _diagnose(_tail(path), has_failed=True)
        if limit:
            return limit
    return Limit.HOST_MEMORY if ended.code == 128 + signal.SIGKILL else None


def _diagnose(output: bytes, has_failed: bool) -> Optional[Limit]:
    from ...diagnosis.root_cause import diagnose

    return _LIMITS.get(diagnose([output], has_failed).cause)


def _tail(path: str) -> bytes:
    with contextlib.suppress(OSError):
        return b"".join(reading.pieces_of(path, -_TAIL_BYTES))
    return b""
