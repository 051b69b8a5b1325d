"""The store of file contents from which snapshots are unpacked, and what a job has added to its own."""

import contextlib
import os
import time
from typing import Iterator, List, Tuple

from ..formats import files, paths
from ..formats.errors import GpuhopError
from ..runner.workspace import blob_folder

_DRAFT_LIFE_SECONDS = 86400


def missing(folder: str) -> List[str]:
    """The hashes that the job's manifest names and the store lacks."""
    blobs = blob_folder(folder)
    os.makedirs(blobs, 0o700, exist_ok=True)
    wanted = {entry[0] for entry in files.read_json(f"{folder}/{paths.MANIFEST}")["files"].values()}
    return sorted(wanted.difference(os.listdir(blobs)))


def put(folder: str, pieces: List[Tuple[str, bytes, bool]]) -> None:
    """Each piece is a hash, the next of its bytes, and whether they are the last."""
    for digest, data, is_last in pieces:
        draft = f"{blob_folder(folder)}/.{digest}.{os.path.basename(folder)}"
        with open(draft, "ab") as file:
            file.write(data)
        if is_last:
            os.replace(draft, f"{blob_folder(folder)}/{digest}")


def prune(folder: str) -> None:
    """After the job in `folder` is removed, drop the contents that no other job names."""
    blobs, jobs = blob_folder(folder), os.path.dirname(folder)
    unused = set(files.list_folder(blobs))
    for job_id in files.list_folder(jobs) if unused else []:
        try:
            manifest = files.read_json(f"{jobs}/{job_id}/{paths.MANIFEST}")
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (GpuhopError, OSError):
            return  # What that job needs is unknown.
        unused.difference_update(entry[0] for entry in manifest["files"].values())
    for name in unused:
        with contextlib.suppress(FileNotFoundError):
            if name[0] != "." or time.time() - os.stat(f"{blobs}/{name}").st_mtime > _DRAFT_LIFE_SECONDS:
                os.unlink(f"{blobs}/{name}")


def has_outputs(folder: str) -> bool:
    return next(outputs(folder), None) is not None


def outputs(folder: str) -> Iterator[str]:
    """The files that tasks wrote into the job folder, relative to it."""
    yield from (f"{paths.OUT}/{path}" for path, _ in _walk(f"{folder}/{paths.OUT}"))
    if not os.path.exists(f"{folder}/{paths.MANIFEST}"):
        return
    manifest = files.read_json(f"{folder}/{paths.MANIFEST}")
    copies = [f"{paths.WORK}/{task}" for task in files.list_folder(f"{folder}/{paths.WORK}") if task.isdigit()]
    for copy in [paths.CODE] + copies:
        for path, info in _walk(f"{folder}/{copy}"):
            sent = manifest["files"].get(path)
            if path not in manifest["links"] and not (sent and (sent[1], sent[3]) == (info.st_size, info.st_mtime)):
                yield f"{copy}/{path}"


def _walk(top: str, inside: str = "") -> Iterator[Tuple[str, os.stat_result]]:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        for entry in os.scandir(f"{top}/{inside}"):
            if not entry.is_dir(follow_symlinks=False):
                yield inside + entry.name, entry.stat(follow_symlinks=False)
            elif entry.name != "__pycache__":
                yield from _walk(top, f"{inside}{entry.name}/")
