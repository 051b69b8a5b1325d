"""Each GPU has a second lock, which nobody can remove: a socket's name in Linux's abstract namespace."""

import os
import socket
import sys
import zlib
from typing import Dict, List, Optional

from ..system.files import read_bytes

_PREFIX = "gpuhop-gpu."
_NOT_LISTENING = b"00000000"


def lock_name(path: str) -> str:
    """Shorten a lock file's path, since a socket's name has room for only 107 bytes."""
    data = os.fsencode(os.path.abspath(path))
    return f"{zlib.crc32(data):08x}{zlib.crc32(data[::-1]):08x}"


def hold(name: str, job_id: str) -> Optional[socket.socket]:
    """Bind and return a socket that holds the lock, or return None where the system has no abstract namespace."""
    if sys.platform != "linux":
        return None
    held = socket.socket(socket.AF_UNIX)
    held.bind(f"\0{_PREFIX}{name}.{job_id[:32]}.{os.urandom(4).hex()}")
    return held


def release(held: socket.socket) -> None:
    """Release a lock.

    Closing would not do if a daemon of the task's kept a copy, so a socket that listens counts as released.
    """
    held.listen(0)
    held.close()


def holders() -> Dict[str, List[str]]:
    """Return the ids of the jobs that hold each lock."""
    found: Dict[str, List[str]] = {}
    try:
        rows = [line.split() for line in read_bytes("/proc/net/unix").splitlines() if _PREFIX.encode() in line]
    except OSError:
        return found
    for row in rows:
        parts = os.fsdecode(row[-1]).split(".")
        if len(row) == 8 and len(parts) == 4 and row[3] == _NOT_LISTENING:
            found.setdefault(parts[1], []).append(parts[2])
    return found
