"""The store of file contents from which snapshots are unpacked."""

import contextlib
import os
from typing import List, Tuple

from ..formats import files, paths
from ..formats.errors import GpuhopError
from ..runner.workspace import blob_folder


def missing(folder: str, hashes: List[str]) -> List[str]:
    """Those that the store lacks."""
    blobs = blob_folder(folder)
    os.makedirs(blobs, 0o700, exist_ok=True)
    return sorted(set(hashes).difference(os.listdir(blobs)))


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
        # A draft is named for its job, and is in use for as long as that job exists.
        if not (name.startswith(".") and os.path.exists(f"{jobs}/{name.rpartition('.')[2]}")):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{blobs}/{name}")
