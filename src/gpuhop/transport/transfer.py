"""Uploads and downloads move files to and from a target. A file gets its real name only when it is whole."""

import contextlib
import hashlib
import io
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from ..remote.jobdir.outputs import Output, Version, version_of
from ..remote.system.errors import GpuhopError
from ..remote.transfer import chunks
from . import Transport

_UPLOAD_BATCH_BYTES = 4 << 20
_BATCHES_UNDER_WAY = 4
_TRIES = 3


class Upload:
    """An upload sends files in batches, and waits for the target only in `flush`."""

    def __init__(self, transport: Transport, job_id: str, mode: int = 0o666, sync: bool = False) -> None:
        self._transport = transport
        self._job_id = job_id
        self._mode = mode
        self._sync = sync
        self._batch: list[chunks.Chunk] = []
        self._size = 0
        self._unconfirmed: deque[Callable[[], None]] = deque()

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        """Yield a file to write to, which becomes `path` on the target unless the block raises."""
        file = _UploadFile(path, self._add)
        yield cast(IO[bytes], file)
        self._add(chunks.Chunk(path, file.tell(), b"", is_last=True))

    def flush(self) -> None:
        """Send the last batch, and wait until all are written."""
        self._send(0)

    def _send(self, most_unconfirmed: int) -> None:
        batch, self._batch, self._size = self._batch, [], 0
        if batch:
            self._unconfirmed.append(self._transport.begin(chunks.write, batch, self._job_id, self._mode, self._sync))
        while len(self._unconfirmed) > most_unconfirmed:
            self._unconfirmed.popleft()()

    def _add(self, chunk: chunks.Chunk) -> None:
        if self._batch and self._batch[-1].path == chunk.path and not self._batch[-1].is_last and chunk.is_last:
            self._batch[-1] = self._batch[-1]._replace(is_last=True)
            return
        self._batch.append(chunk)
        self._size += len(chunk.data)
        if self._size >= _UPLOAD_BATCH_BYTES:
            self._send(_BATCHES_UNDER_WAY)


class _UploadFile(io.RawIOBase):
    """This file object turns each write into a chunk of an `Upload`."""

    def __init__(self, path: str, add: Callable[[chunks.Chunk], None]) -> None:
        self._path = path
        self._add = add
        self._offset = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def write(self, data: Any) -> int:
        self._add(chunks.Chunk(self._path, self._offset, bytes(data), is_last=False))
        self._offset += len(data)
        return len(data)


class Download:
    """A `Download` is the state of one file's transfer. It is written to a partial file, and can be resumed."""

    def __init__(self, name: str, destination: str, output: Output) -> None:
        self.name = name
        self.destination = destination
        self.path = output.path
        self.mode = output.mode
        self.tries = 0
        self.begin(output.version)

    def begin(self, version: Version) -> None:
        """Start or resume the download of this version of the file.

        The partial file's name holds the version, so that an interrupted download is resumed only for the same content.
        """
        self.version = version
        self.tries += 1
        self.part = f"{self._stem()}{version.size}-{version.modified}.part"
        is_there = os.path.isfile(self.part) and not os.path.islink(self.part)
        self.offset = min(os.path.getsize(self.part), version.size) if is_there else 0

    def is_up_to_date(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            info = os.lstat(self.destination)
            return version_of(info) == self.version
        return False

    def append(self, data: bytes) -> None:
        chunks.write_at(self.part, self.offset, data, 0o600)
        self.offset += len(data)

    def finish(self) -> None:
        """Give the partial file its mode, its time and its real name."""
        os.chmod(self.part, self.mode & 0o777 | 0o600)
        os.utime(self.part, ns=(time.time_ns(), self.version.modified))
        os.replace(self.part, self.destination)

    def abandon(self) -> None:
        """Delete the partial file."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.part)

    def _stem(self) -> str:
        folder, name = os.path.split(self.destination)
        return f"{folder}/.gpuhop-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}-"


def destination(folder: str, name: str) -> str:
    """Return the path for `name` in the folder, and create its parent.

    Neither a name from the other machine nor a link on this one may lead out of the folder.
    """
    path = os.path.normpath(f"{folder}/{name}")
    parent = os.path.realpath(os.path.dirname(path))
    if ".." in name.split("/") or not f"{parent}/".startswith(os.path.join(os.path.realpath(folder), "")):
        raise GpuhopError(f"{name} would land outside {folder}, so nothing more was downloaded")
    os.makedirs(parent, exist_ok=True)
    return path


def download_all(transport: Transport, downloads: list[Download]) -> list[str]:
    """Download the files in one stream, and return the names of those that kept changing or disappeared."""
    missed = []
    while downloads:
        again = []
        ranges = [chunks.Range(each.path, each.offset, each.version) for each in downloads]
        for number, data, version in transport.iterate(chunks.read, ranges):
            download = downloads[number]
            if version == download.version:
                download.append(data)
                if download.offset == download.version.size:
                    download.finish()
                continue
            download.abandon()
            if version and download.tries < _TRIES:
                download.begin(version)
                again.append(download)
            else:
                missed.append(download.name)
        downloads = again
    return missed
