"""Bring a job's files home."""

import os
from collections.abc import Callable
from typing import NamedTuple

from ..backends.base import Backend
from ..formats import calls
from ..host import outputs
from ..model.status import Record
from ..transport.download import Download, carry, destination

OUT_FOLDER = "gpuhop-out"

_TASKS_PER_PAGE = 2000


class Fetched(NamedTuple):
    folder: str
    files: int
    size: int
    unmatched: list[str]
    missed: list[str]  # They kept changing, or went away.


def default_folder(record: Record) -> str:
    """Beside where the job was submitted from, if that is on this machine."""
    origin = record.origin if record.origin and os.path.isdir(record.origin) else os.getcwd()
    return f"{origin}/{OUT_FOLDER}/{record.id}"


def fetch(
    backend: Backend,
    record: Record,
    globs: list[str] | None,
    to: str | None,
    has_ended: bool,
    warn: Callable[[str], None],
) -> Fetched:
    """With no globs, what the job keeps."""
    folder = os.path.abspath(to or default_folder(record))
    unmatched: list[str] | None = None
    transport, missed = backend.transport, backend.gather(record, globs)
    count = size = 0
    for first in range(0, record.total, _TASKS_PER_PAGE):
        stop = min(first + _TASKS_PER_PAGE, record.total)
        found = transport.call(outputs.find, record.folder, globs, first, stop, backend.is_mirrored)
        unmatched = [pattern for pattern in found["unmatched"] if unmatched is None or pattern in unmatched]
        for name in found["skipped"][:5]:
            warn(f"{name} is a link to a folder or out of the job, so it was not fetched")
        found["files"] = {name: entry for name, entry in found["files"].items() if not name.endswith(calls.RESULT)}
        if not found["files"]:
            continue
        if to is None:
            _make_out_folder(os.path.dirname(folder))
        downloads = [Download(name, destination(folder, name), *entry) for name, entry in found["files"].items()]
        waiting = [download for download in downloads if not download.is_home()]
        if transport.is_local and (has_ended or backend.is_mirrored):
            waiting = [download for download in waiting if not _link(download, record)]
        missed += carry(transport, waiting)
        home = [(download.path, download.version) for download in downloads if download.name not in missed]
        transport.call(outputs.note_fetched, record.folder, home)
        count, size = count + len(home), size + sum(version[0] for _, version in home)
    return Fetched(folder, count, size, unmatched or [], missed)


def _make_out_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
        with open(f"{folder}/.gitignore", "w") as file:
            file.write("*\n")


def _link(download: Download, record: Record) -> bool:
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
