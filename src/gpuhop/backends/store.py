"""A `JobStore` reads and removes a job's files, wherever they are."""

import io
from collections.abc import Callable, Iterator
from typing import IO, Any, Concatenate

from ..remote.jobdir import file_access
from ..remote.system import files
from ..remote.system.errors import GpuhopError
from ..transport import Arguments, Result, Transport

_CHUNK_BYTES = 1 << 18


class JobStore:
    """A store gives access to one job's files. This class reaches the real job folder through a transport."""

    is_mirror = False  # Whether `path` is only the client's copy of the folder.

    def __init__(self, transport: Transport, path: str) -> None:
        self.transport = transport
        self.path = path

    @property
    def real_path(self) -> str:
        """This is the folder's path as the job sees it."""
        return self.path

    def call(
        self, function: Callable[Concatenate[str, Arguments], Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Run an endpoint whose first argument is the job folder."""
        return self.transport.call(function, self.path, *args, **kwargs)

    def read(self, name: str, offset: int, limit: int = _CHUNK_BYTES) -> bytes:
        """Return up to `limit` bytes of a file, or b"" if it is missing. A negative offset counts from the end."""
        return self.transport.call(file_access.read, f"{self.path}/{name}", offset, limit) or b""

    def chunks(self, name: str, offset: int = 0) -> Iterator[bytes]:
        """Yield a file's content from `offset` to its current end."""
        while data := self.read(name, offset):
            yield data
            offset += len(data)
            if len(data) < _CHUNK_BYTES:
                return

    def document(self, name: str) -> files.Json:
        """Read and parse a JSON file of the job folder."""
        data = b"".join(self.chunks(name))
        if not data:
            raise GpuhopError(f"{self.path}/{name} is missing or empty")
        return files.unpack(data, f"{self.path}/{name}")

    def open(self, name: str) -> IO[bytes]:
        return io.BufferedReader(_Reader(self, name), _CHUNK_BYTES)

    def gather(self, globs: list[str] | None) -> list[str]:
        """Make the job's outputs readable under `path`, and return the names of those that are unavailable."""
        return []

    def live(self) -> "JobStore | None":
        """Return the real folder of a job that runs, if it can be reached."""
        return self

    def port_forwarder(self, start: str) -> list[str] | None:
        """Return a command that takes LOCAL:REMOTE, if a client can attach to that start only through a port."""
        return None

    def has_unfetched_outputs(self) -> bool:
        from ..remote.jobdir import outputs

        return self.call(outputs.has_unfetched)

    def is_private(self) -> bool:
        """Tell whether only this user can write to the real folder."""
        return self.call(file_access.is_private)

    def remove(self, job_id: str, newest: int | None = None) -> None:
        """Delete the job's files. With `newest`, refuse a job that has had a later submission than that."""
        self.call(file_access.remove_job, job_id, newest)


class _Reader(io.RawIOBase):
    """A `_Reader` presents a file of a store as a raw, seekable stream."""

    def __init__(self, store: JobStore, name: str) -> None:
        self._store = store
        self._name = name
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            raise io.UnsupportedOperation("the size of a file in a store is not known")
        self._offset = self._offset + offset if whence == io.SEEK_CUR else offset
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._store.read(self._name, self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
