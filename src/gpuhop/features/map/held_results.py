"""These classes keep the results of an `Executor` in memory while they are few, and on disk beyond that."""

import os
import threading
import weakref
from typing import IO, NamedTuple

from ...jobs.create import sources
from ...remote.system import files

_MEMORY_BYTES = 64 << 20
_SMALL_BYTES = 4096  # Such a result costs little more than its future.
_FILE_BYTES = 256 << 20  # A file goes once no future needs it.


class OnDisk(NamedTuple):
    """This is a pickled result in a temporary file."""

    file: IO[bytes]
    extents: list[tuple[int, int]]

    def read(self) -> bytes:
        return b"".join(os.pread(self.file.fileno(), size, offset) for offset, size in self.extents)


class HeldResults:
    """This counts the bytes of the results whose futures are still in use."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A future may be collected while it is held.
        self._bytes_in_memory = 0
        self._file: IO[bytes] | None = None
        self._file_size = 0

    def hold(self, pieces: list[bytes], owner: object) -> bytes | OnDisk:
        """Return a result as bytes, which count for as long as `owner` lives, or else write it to disk."""
        size = sum(map(len, pieces))
        if size <= _SMALL_BYTES:
            return b"".join(pieces)
        if self._bytes_in_memory + size <= _MEMORY_BYTES or not self._bytes_in_memory:
            self._count(size)
            weakref.finalize(owner, self._count, -size)
            return b"".join(pieces)
        if self._file is None or self._file_size > _FILE_BYTES:
            self._file, self._file_size = sources.scratch(), 0
        extents = []
        for piece in pieces:
            files.write_at(self._file.fileno(), piece, self._file_size)
            extents.append((self._file_size, len(piece)))
            self._file_size += len(piece)
        return OnDisk(self._file, extents)

    def _count(self, size: int) -> None:
        with self._lock:
            self._bytes_in_memory += size
