"""These functions download a job's files."""

import contextlib
import glob
import itertools
import os
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from ..backends.store import JobStore
from ..model.log import log
from ..model.parsers import show_size
from ..model.status import Record
from ..remote.jobdir import outputs, paths
from ..remote.system import formatting
from ..transport.transfer import Download, destination, download_all

_MOST_NAMES_SHOWN = 10


class Fetched(NamedTuple):
    """A `Fetched` sums up one download of a job's files."""

    folder: str
    files: int
    size: int
    unmatched: list[str]
    missed: list[str]  # They kept changing, or went away.
    new_files: int  # Of `files`, those that were not here already.
    new_size: int


def default_folder(record: Record) -> str:
    """Return the job's folder in gpuhop-out: where it was submitted if that is here, or else the working folder."""
    origin = record.origin if record.origin and os.path.isdir(record.origin) else os.getcwd()
    return f"{origin}/{paths.DOWNLOADS}/{record.id}"


def fetch(store: JobStore, record: Record, globs: list[str] | None, to: str | None, is_automatic: bool) -> Fetched:
    """Download the files that match the globs or, with none, those that the job keeps.

    `is_automatic` says that the job has ended, and that the user typed no `fetch`.
    """
    folder = os.path.abspath(to or default_folder(record))
    unmatched: list[str] = []
    missed = store.gather(globs)
    count = size = new_count = new_size = 0
    for found in store.iterate(outputs.find_in_pages, globs, store.is_mirror):
        unmatched = found.unmatched
        for name in found.skipped[:5]:
            log.warning(f"{name} is a link to a folder or out of the job, so it was not downloaded")
        if not found.files:
            continue
        if to is None:
            _make_out_folder(os.path.dirname(folder))
        downloads = [Download(name, destination(folder, name), output) for name, output in found.files.items()]
        waiting = [download for download in downloads if not download.is_up_to_date()]
        if is_automatic:
            waiting = _protect_edited_files(waiting, store)
        missed += download_all(store.transport, waiting)
        arrived = [(download.path, download.version) for download in downloads if download.name not in missed]
        store.call(outputs.record_fetched, arrived)
        count, size = count + len(arrived), size + sum(version.size for _, version in arrived)
        new_sizes = [download.version.size for download in waiting if download.name not in missed]
        new_count, new_size = new_count + len(new_sizes), new_size + sum(new_sizes)
    return Fetched(folder, count, size, unmatched, missed, new_count, new_size)


def fetch_output_folders(store: JobStore, folders: Mapping[int, str], writers: dict[str, int]) -> list[str]:
    """Download each task's output folder into the folder that is given for it, and return the problems.

    `writers` holds the task from which each path here has come. No other task's file replaces that.
    """
    source = store.live()
    if source is None:
        store.gather(None)
    source = source or store
    downloads, problems = [], []
    for task, found in zip(folders, source.call(outputs.of_tasks, list(folders)), strict=True):
        for name, output in found.items():
            path = destination(folders[task], name)
            if writers.setdefault(path, task) == task:
                downloads.append(Download(path, path, output))
            else:
                problems.append(f"{path} is that of task {writers[path]}, although task {task} wrote one too")
    missed = download_all(source.transport, [download for download in downloads if not download.is_up_to_date()])
    source.call(outputs.record_fetched, [(each.path, each.version) for each in downloads if each.name not in missed])
    return [*problems, *(f"{path} could not be downloaded" for path in missed)]


def log_result(fetched: Fetched) -> None:
    """Tell the user what was downloaded, and what was not."""
    if not fetched.missed:
        for pattern in fetched.unmatched:
            log.warning(f"no file matches {pattern}")
    for name in fetched.missed:
        log.warning(f"{name} could not be downloaded: it kept changing, or is gone")
    if fetched.files:
        folder = fetched.folder
        with contextlib.suppress(FileNotFoundError):  # The current folder may have been deleted.
            folder = folder.removeprefix(f"{os.getcwd()}/")
        if fetched.new_files:
            log.info(
                f"downloaded {formatting.count(fetched.new_files, 'file')}, {show_size(fetched.new_size)}, to {folder}"
            )
        else:
            log.info(f"{folder} is up to date, with {formatting.count(fetched.files, 'file')}")


def log_files_left(store: JobStore, record: Record) -> None:
    """Tell the user of results that are only on the target. Under sbatch, they would be beside the script."""
    if names := store.call(outputs.unfetched_in_workdir, _MOST_NAMES_SHOWN):
        command = shlex.join(["gpuhop", "fetch", record.id, *map(glob.escape, names)])
        log.info(f"it also wrote files that were not downloaded, for which there is --keep. To get them now: {command}")


def _make_out_folder(folder: str) -> None:
    """Create the output folder, with a .gitignore that hides it from git."""
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
        with open(f"{folder}/.gitignore", "w") as file:
            file.write("*\n")


def _protect_edited_files(downloads: list[Download], store: JobStore) -> list[Download]:
    """Return the downloads that are still needed, and rename any edited file that one of them would overwrite."""
    existing = {each.path: os.lstat(each.destination) for each in downloads if os.path.lexists(each.destination)}
    if not existing:
        return downloads
    versions = store.call(outputs.fetched_versions, list(existing))
    edited = {path for path, info in existing.items() if outputs.version_of(info) not in versions[path]}
    due = [each for each in downloads if each.path not in edited or each.version not in versions[each.path]]
    for download in (each for each in due if each.path in edited):
        names = (f"{download.destination}.edited-{number}" for number in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        os.rename(download.destination, aside)
        log.warning(f"the job has a new {download.name}, and yours had been changed. It is now {aside}")
    return due
