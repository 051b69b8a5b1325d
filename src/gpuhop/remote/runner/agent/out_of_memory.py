"""This module tells from a task's ending, and from the end of its output, whether it ran out of memory."""

import contextlib
import re
import signal
from typing import Iterable, Optional

from ...diagnosis import rules
from ...jobdir import reading
from ...jobdir.packing import Limit
from ...system.files import read_bytes
from ..messages import TaskEnded

_TAIL_BYTES = 1 << 16
_LIMITS = {"cuda-oom": Limit.GPU_MEMORY, "host-oom": Limit.HOST_MEMORY, "shm-too-small": Limit.HOST_MEMORY}
# These have other causes too, but are what CUDA's libraries say when they find the card full.
_LIBRARY_LACKS_MEMORY = re.compile(
    r"CU(BLAS|DNN)_STATUS_NOT_INITIALIZED|CUDNN_STATUS_INTERNAL_ERROR|cusolverDnCreate"
    r"|nable to find (a valid cuDNN algorithm|an engine to execute)"
)


def kills_on_host() -> int:
    """Return how many processes the kernel has killed for lack of memory, in any control group."""
    with contextlib.suppress(OSError):
        found = re.search(rb"^oom_kill (\d+)", read_bytes("/proc/vmstat"), re.MULTILINE)
        return int(found[1]) if found else 0
    return 0


def find(ended: TaskEnded, outputs: Iterable[str], kills_before: int) -> Optional[Limit]:
    """Return the memory that a task lacked, if any. `outputs` are its log, and the files that took its errors.

    Exit code 0 clears no task, since a shell script goes on after one of its programs has crashed.
    """
    if ended.outcome == "oom":
        return Limit.HOST_MEMORY
    if ended.outcome not in ("succeeded", "failed") or ended.cause:
        return None
    for path in outputs:
        limit = _diagnose(_tail(path), ended.outcome == "failed", kills_before)
        if limit:
            return limit
    return Limit.HOST_MEMORY if ended.code == 128 + signal.SIGKILL else None


def _diagnose(output: bytes, has_failed: bool, kills_before: int) -> Optional[Limit]:
    text = output.decode("utf-8", "replace")
    if not (_may_lack_memory(text.lower()) or _LIBRARY_LACKS_MEMORY.search(text)):
        return None
    from ...diagnosis import root_cause

    found = root_cause.diagnose([output], has_failed)
    if found.cause == "host-oom" and found.strength < root_cause.CAUSE and not has_failed:
        # A shell also prints "Killed" for a server that its script has ended on purpose.
        return Limit.HOST_MEMORY if kills_on_host() > kills_before else None
    if found.cause not in _LIMITS and any(_LIBRARY_LACKS_MEMORY.search(line.text) for line in found.evidence):
        return Limit.GPU_MEMORY
    return _LIMITS.get(found.cause)


def _may_lack_memory(lowered: str) -> bool:
    """Tell cheaply whether a rule could match, since every task's output passes through here."""
    return any(pattern.key in lowered for pattern in rules.patterns() if pattern.rule.cause in _LIMITS)


def _tail(path: str) -> bytes:
    with contextlib.suppress(OSError):
        return b"".join(reading.pieces_of(path, -_TAIL_BYTES))
    return b""
