"""These functions read a process's signals and activity from /proc. Whatever cannot be read counts as absent."""

import os
import re
from typing import Dict, List, Set

from ..system.files import read_bytes


def handles(pid: int, number: int) -> bool:
    """Tell whether the process has a handler for the signal, or takes it with `sigwait`."""
    return _in_masks(pid, number, "SigCgt", "SigBlk") or "sigtimedwait" in blocked_in(pid)


def ignores(pid: int, number: int) -> bool:
    return _in_masks(pid, number, "SigIgn")


def is_pending(pid: int, number: int) -> bool:
    return _in_masks(pid, number, "ShdPnd", "SigPnd")


def blocked_in(pid: int) -> str:
    """Return the kernel function in which the main thread sleeps, such as do_wait."""
    return _read(pid, "wchan")


def wake_ups(pid: int) -> str:
    """Return a count that changes whenever the main thread has run."""
    return _status(pid).get("voluntary_ctxt_switches", "")


def has_failed(pid: int) -> bool:
    """Tell whether the process has ended badly, and its parent has yet to reap it."""
    fields = _stat(pid)
    return fields[:1] == ["Z"] and fields[49:50] != ["0"]


def name(pid: int) -> str:
    return _read(pid, "comm").strip()


def argv(pid: int) -> List[str]:
    return _read(pid, "cmdline").split("\0")


def environment(pid: int) -> Dict[str, str]:
    """Return the variables that the process was started with."""
    entries = (entry.partition("=") for entry in _read(pid, "environ").split("\0"))
    return {variable: value for variable, _, value in entries}


def thread_names(pid: int) -> List[str]:
    try:
        return [_read(pid, f"task/{thread}/comm").strip() for thread in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def semaphores(pid: int) -> Set[str]:
    """Return the inodes of the POSIX semaphores that the process has open."""
    return set(re.findall(r"(\d+) +/dev/shm/sem\.", _read(pid, "maps")))


def reads_a_pipe(pid: int) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/fd/0").startswith("pipe:")
    except OSError:
        return False


def _in_masks(pid: int, number: int, *masks: str) -> bool:
    status = _status(pid)
    return any(int(status.get(mask, "0"), 16) & (1 << (number - 1)) for mask in masks)


def _status(pid: int) -> Dict[str, str]:
    lines = (line.partition(":") for line in _read(pid, "status").splitlines())
    return {key: value.strip() for key, _, value in lines}


def _stat(pid: int) -> List[str]:
    """Return the fields after the process's name, which may hold spaces."""
    return _read(pid, "stat").rpartition(")")[2].split()


def _read(pid: int, file: str) -> str:
    try:
        return os.fsdecode(read_bytes(f"/proc/{pid}/{file}"))
    except OSError:
        return ""
