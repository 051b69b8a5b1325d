"""Read a job folder, wherever it is."""

import io
from collections.abc import Iterator
from typing import IO, Any

from ..remote.host import file_access
from ..remote.system import files
from ..remote.system.errors import GpuhopError
from ..transport import Transport

_CHUNK_BYTES = 1 << 18


class JobFolder:
    def __init__(self, transport: Transport, path: str) -> None:
        self._transport = transport
        self._path = path

    def read(self, name: str, offset: int, limit: int = _CHUNK_BYTES) -> bytes:
        """Empty for a file that is not there yet. A negative offset counts from the end."""
        return self._transport.call(file_access.read, f"{self._path}/{name}", offset, limit) or b""

    def chunks(self, name: str, offset: int = 0) -> Iterator[bytes]:
        while data := self.read(name, offset):
            yield data
            offset += len(data)
            if len(data) < _CHUNK_BYTES:
                return

    def document(self, name: str) -> files.Json:
        data = b"".join(self.chunks(name))
        if not data:
            raise GpuhopError(f"{self._path}/{name} is missing or empty")
        return files.unpack(data, f"{self._path}/{name}")

    def open(self, name: str) -> IO[bytes]:
        return io.BufferedReader(_Reader(self, name), _CHUNK_BYTES)


class _Reader(io.RawIOBase):
    def __init__(self, folder: JobFolder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (self._offset if whence == io.SEEK_CUR else 0)
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._folder.read(self._name, self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
