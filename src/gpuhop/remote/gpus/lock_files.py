"""These functions use the lock folder. Every user can write there, so nothing in it is trusted or waited on."""

import contextlib
import os
import stat
from typing import Dict, List, NamedTuple, Optional

from ..system.files import read_bytes

LARGEST_BYTES = 1 << 16


class SharedLock(NamedTuple):
    """This is one shared `flock`, as /proc/locks lists it."""

    pid: int  # Of the process that took it, which may have ended since.
    inode: int


def open_file(folder: str, name: str, create: bool) -> Optional[int]:
    """Open an ordinary file, or return None. A new one is open to every user."""
    path, flags = os.path.join(folder, name), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    try:
        fd = _create(folder, path, flags) if create else None
        fd = os.open(path, flags) if fd is None else fd
    except OSError:
        return None
    if stat.S_ISREG(os.fstat(fd).st_mode):
        return fd
    os.close(fd)
    return None


def write(fd: int, data: bytes) -> None:
    """Write at the file's start, unless it may be somebody's own file that has been linked here."""
    with contextlib.suppress(OSError):
        info = os.fstat(fd)
        if info.st_nlink <= 1 and info.st_size <= LARGEST_BYTES:
            os.pwrite(fd, data, 0)


def is_held_by_a_runner(folder: str, name: str) -> bool:
    """Tell from /proc/locks whether a runner may hold a lock file. This is for a file that cannot be opened."""
    try:
        inode = os.lstat(os.path.join(folder, name)).st_ino
    except OSError:
        return False
    return any(lock.inode == inode and not is_another_program(lock.pid) for lock in shared_locks())


def names(folder: str) -> List[str]:
    """Return a folder's entries in order, or none if it cannot be read."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def shared_locks() -> List[SharedLock]:
    """Return the shared `flock`s on this machine, as far as Linux shows them."""
    try:
        rows = [line.split() for line in read_bytes("/proc/locks").splitlines()]
    except OSError:
        return []
    held = (row for row in rows if row[1:4:2] == [b"FLOCK", b"READ"])
    return [SharedLock(int(row[4]), int(row[5].rpartition(b":")[2])) for row in held]


def is_another_program(pid: int) -> bool:
    """Tell whether the process is alive, and certainly no runner."""
    try:
        command = read_bytes(f"/proc/{pid}/cmdline")
    except OSError:
        return False
    return bool(command) and b"runner.pyz" not in command


def removed_but_held(folder: str) -> Dict[str, str]:
    """Return the content, by name, of removed lock files that runners hold. Another user's cannot be seen."""
    found = {}
    for pid in {lock.pid for lock in shared_locks() if not is_another_program(lock.pid)}:
        for fd in names(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                path, mark, _ = os.readlink(f"/proc/{pid}/fd/{fd}").rpartition(" (deleted)")
                if mark and os.path.dirname(path) == os.path.realpath(folder):
                    with open(f"/proc/{pid}/fd/{fd}", "rb") as file:
                        found[os.path.basename(path)] = os.fsdecode(file.read(32))
    return found


def _create(folder: str, path: str, flags: int) -> Optional[int]:
    """Create the file, and its folder if need be, and return its descriptor; or None if it exists.

    O_CREAT alone is refused on another user's file in a sticky folder.
    """
    with contextlib.suppress(FileExistsError):
        os.makedirs(folder)
        os.chmod(folder, 0o1777)
    info = os.lstat(folder)
    if stat.S_ISLNK(info.st_mode) and info.st_uid not in (0, os.getuid()):
        raise PermissionError(folder)
    try:
        fd = os.open(path, flags | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return None
    os.fchmod(fd, 0o666)
    return fd
