"""Bring a job's files home."""

import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

from ..backends.base import Backend
from ..model.status import Record
from ..remote.jobdir import calls, outputs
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
    is_unasked: bool,
    warn: Callable[[str], None],
) -> Fetched:
    """With no globs, what the job keeps. `is_unasked` says that the job has ended, and the user typed no `fetch`."""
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
        if is_unasked:
            waiting = _sparing_edits(waiting, backend, record, warn)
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


def _sparing_edits(
    downloads: list[Download], backend: Backend, record: Record, warn: Callable[[str], None]
) -> list[Download]:
    """Return those that are still to be made. A fetched file that the user has changed is never overwritten."""
    existing = {each.path: os.lstat(each.destination) for each in downloads if os.path.lexists(each.destination)}
    if not existing:
        return downloads
    versions = backend.transport.call(outputs.fetched_versions, record.folder, list(existing))
    edited = {path for path, info in existing.items() if [info.st_size, info.st_mtime_ns] not in versions[path]}
    due = [each for each in downloads if each.path not in edited or each.version not in versions[each.path]]
    for download in (each for each in due if each.path in edited):
        names = (f"{download.destination}.edited-{number}" for number in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        os.rename(download.destination, aside)
        warn(f"the job has a new {download.name}, and yours had been changed. It is now {aside}")
    return due
