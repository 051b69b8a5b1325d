"""Bring a job's files home. A file appears under its own name only when it is whole."""

import contextlib
import hashlib
import os
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ..formats.errors import GpuhopError
from ..host import outputs
from ..model.status import Record
from ..transport import Transport

OUT_FOLDER = "gpuhop-out"

_BATCH_BYTES = 8 << 20
_BATCH_FILES = 500
_TASKS_PER_PAGE = 2000
_TRIES = 3


class Fetched(NamedTuple):
    folder: str
    files: int
    size: int
    unmatched: list[str]
    missed: list[str]  # They kept changing, or went away.


class _Download:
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


def default_folder(record: Record) -> str:
    """Beside where the job was submitted from, if that is on this machine."""
    origin = record.origin if record.origin and os.path.isdir(record.origin) else os.getcwd()
    return f"{origin}/{OUT_FOLDER}/{record.id}"


def fetch(
    transport: Transport,
    record: Record,
    globs: list[str] | None,
    to: str | None,
    has_ended: bool,
    warn: Callable[[str], None],
) -> Fetched:
    """With no globs, what the job keeps."""
    folder = os.path.abspath(to or default_folder(record))
    unmatched: list[str] | None = None
    missed: list[str] = []
    count = size = 0
    for first in range(0, record.total, _TASKS_PER_PAGE):
        found = transport.call(outputs.find, record.folder, globs, first, min(first + _TASKS_PER_PAGE, record.total))
        unmatched = [pattern for pattern in found["unmatched"] if unmatched is None or pattern in unmatched]
        for name in found["skipped"][:5]:
            warn(f"{name} is a link to a folder or out of the job, so it was not fetched")
        if not found["files"]:
            continue
        if to is None:
            _make_out_folder(os.path.dirname(folder))
        downloads = [_Download(name, _destination(folder, name), *entry) for name, entry in found["files"].items()]
        waiting = [download for download in downloads if not download.is_home()]
        if transport.is_local and has_ended:
            waiting = [download for download in waiting if not _link(download, record)]
        missed += _download(transport, deque(waiting))
        home = [(download.path, download.version) for download in downloads if download.name not in missed]
        transport.call(outputs.note_fetched, record.folder, home)
        count, size = count + len(home), size + sum(version[0] for _, version in home)
    return Fetched(folder, count, size, unmatched or [], missed)


def _make_out_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
        with open(f"{folder}/.gitignore", "w") as file:
            file.write("*\n")


def _destination(folder: str, name: str) -> str:
    """Neither a name from the other machine nor a link on this one may lead out of the folder."""
    path = os.path.normpath(f"{folder}/{name}")
    parent = os.path.realpath(os.path.dirname(path))
    if ".." in name.split("/") or not f"{parent}/".startswith(os.path.join(os.path.realpath(folder), "")):
        raise GpuhopError(f"{name} would land outside {folder}, so nothing more was fetched")
    os.makedirs(parent, exist_ok=True)
    return path


def _link(download: _Download, record: Record) -> bool:
    """On one disk, a second name for a file of the job folder costs no space."""
    if not download.path.startswith(f"{record.folder}/") or download.offset:
        return False
    try:
        os.link(os.path.realpath(download.path), download.part)
    except OSError:
        return False
    os.replace(download.part, download.destination)
    download.abandon()  # Renaming onto another name of the same file leaves both.
    return True


def _download(transport: Transport, waiting: deque[_Download]) -> list[str]:
    missed = []
    while waiting:
        batch: list[tuple[_Download, int]] = []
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
