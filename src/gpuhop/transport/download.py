"""Copy files from another machine. Each appears under its own name only when it is whole."""

import contextlib
import hashlib
import os
from collections import deque

from ..remote.jobdir import outputs
from ..remote.system.errors import GpuhopError
from . import Transport

_BATCH_BYTES = 8 << 20
_BATCH_FILES = 500
_TRIES = 3


class Download:
    def __init__(self, name: str, destination: str, path: str, version: list[int], mode: int) -> None:
        self.name = name
        self.destination = destination
        self.path = path
        self.mode = mode
        self.tries = 0
        self.begin(version)

    def begin(self, version: list[int]) -> None:
        """The part's name holds the version, so that a cut download goes on only with the same file."""
        self.version = version
        self.tries += 1
        self.part = f"{self._stem()}{version[0]}-{version[1]}.part"
        is_there = os.path.isfile(self.part) and not os.path.islink(self.part)
        self.offset = min(os.path.getsize(self.part), version[0]) if is_there else 0

    def is_home(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            info = os.lstat(self.destination)
            return [info.st_size, info.st_mtime_ns] == self.version
        return False

    def append(self, data: bytes) -> None:
        with open(os.open(self.part, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
            file.truncate(self.offset)
            file.seek(self.offset)
            self.offset += file.write(data)

    def finish(self) -> None:
        os.chmod(self.part, self.mode & 0o777 | 0o600)
        os.utime(self.part, ns=(self.version[1], self.version[1]))
        os.replace(self.part, self.destination)

    def abandon(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.part)

    def _stem(self) -> str:
        folder, name = os.path.split(self.destination)
        return f"{folder}/.gpuhop-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}-"


def destination(folder: str, name: str) -> str:
    """Neither a name from the other machine nor a link on this one may lead out of the folder."""
    path = os.path.normpath(f"{folder}/{name}")
    parent = os.path.realpath(os.path.dirname(path))
    if ".." in name.split("/") or not f"{parent}/".startswith(os.path.join(os.path.realpath(folder), "")):
        raise GpuhopError(f"{name} would land outside {folder}, so nothing more was fetched")
    os.makedirs(parent, exist_ok=True)
    return path


def carry(transport: Transport, downloads: list[Download]) -> list[str]:
    """Returns the names of those that kept changing, or went away."""
    waiting = deque(downloads)
    missed = []
    while waiting:
        batch: list[tuple[Download, int]] = []
        room = _BATCH_BYTES
        while waiting and room > 0 and len(batch) < _BATCH_FILES:
            download = waiting.popleft()
            # Past the known end, so that a small file which has grown still comes in one piece.
            length = min(download.version[0] - download.offset + 4096, _BATCH_BYTES)
            batch.append((download, length))
            room -= length
        answers = transport.call(outputs.read, [(d.path, d.offset, length) for d, length in batch])
        for (download, _), answer in zip(batch, answers, strict=True):
            if answer and answer[1] == download.version:
                download.append(answer[0])
                if download.offset == download.version[0]:
                    download.finish()
                    continue
                if answer[0]:
                    waiting.appendleft(download)
                    continue
            download.abandon()
            if answer and download.tries < _TRIES:
                download.begin(answer[1])
                waiting.appendleft(download)
            else:
                missed.append(download.name)
    return missed
