"""A part is a file that is being received. It has a hidden name until it is whole.

That name holds a hash of the real one, by which a later copy finds it, and a token of the copy that writes it. A
later copy takes a part by renaming it. A lock would not do: after a disconnect, its holder may wait for hours.
"""

import contextlib
import errno
import hashlib
import os
import stat
import time
from typing import Dict, List, Union

from . import protocol

_SYNCED_BYTES = 8 << 20  # For small files it would cost more than the copy.
_NOT_KEPT = (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS)


def key(name: str) -> str:
    """Return the hash of a file name that goes into the names of its parts."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def path_for(destination: str, token: str) -> str:
    """Return the path of the part that the copy with this token writes for that destination."""
    folder, _, name = destination.rpartition("/")
    return f"{folder}/.gpuhop-{key(name)}-{token}.part"


def left_in(folder: str) -> Dict[str, List[str]]:
    """Return the parts that other copies have left in a folder, by key."""
    found: Dict[str, List[str]] = {}
    with contextlib.suppress(PermissionError):
        for entry in os.scandir(folder):
            match = protocol.PART.match(entry.name)
            if match:
                found.setdefault(match.group(1), []).append(entry.path)
    return found


def stamp(file: Union[int, str], modified: int, mode: int) -> None:
    """Set a file's time and mode, where the file system has them and the file is the user's."""
    try:
        os.utime(file, ns=(int(time.time() * 1e9), modified))  # Sites purge scratch folders by the access time.
        os.chmod(file, mode)
    except OSError as error:
        if error.errno not in _NOT_KEPT:
            raise


class Part:
    """A `Part` writes one incoming file, and keeps the checksum of what it holds so far."""

    def __init__(self, destination: str, token: str) -> None:
        self.digest = hashlib.sha256()
        self.size = 0
        self._destination = destination
        self._path = path_for(destination, token)
        self._fd = -1

    def take_over(self, path: str) -> bool:
        """Continue from the part that an earlier copy left at `path`, and tell whether that worked."""
        try:
            info = os.lstat(path)
            if not stat.S_ISREG(info.st_mode) or info.st_nlink > 1 or not os.access(path, os.R_OK | os.W_OK):
                return False
            os.rename(path, self._path)
        except OSError:
            return False
        self._fd = os.open(self._path, os.O_RDWR | os.O_NOFOLLOW)
        self.size = info.st_size
        self.digest = protocol.checksum(self._fd, self.size)
        return True

    def write(self, offset: int, data: memoryview) -> None:
        if self._fd < 0:
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        elif not os.path.lexists(self._path):
            raise OSError(errno.EBUSY, "another copy has taken it over")
        if offset != self.size:  # What was there is not the start of this file.
            os.ftruncate(self._fd, 0)
            self.digest, self.size = hashlib.sha256(), 0
        self.digest.update(data)
        while data:
            written = os.pwrite(self._fd, data, self.size)
            self.size, data = self.size + written, data[written:]

    def finish(self, checksum: str, time: int, mode: int) -> None:
        """Verify the checksum, set the time and the mode, and give the file its real name."""
        if self.digest.hexdigest() != checksum:
            raise OSError(errno.EIO, "what arrived does not have the checksum of what was sent")
        if self.size >= _SYNCED_BYTES:  # Or after a crash it could have its name and time, and not its content.
            os.fsync(self._fd)
        stamp(self._fd, time, mode)
        self._close()  # NFS tells of a failed write only now.
        os.rename(self._path, self._destination)

    def abandon(self) -> None:
        """Close and remove the part."""
        with contextlib.suppress(OSError):
            self._close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def _close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)
