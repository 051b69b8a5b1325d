"""Fill and prune the store of file contents from which snapshots are unpacked."""

import contextlib
import fcntl
import os
from typing import Iterable, Iterator, List, Optional

from ..system import files, wire
from ..system.errors import GpuhopError
from . import blobs, paths


@wire.endpoint
def missing(folder: str, hashes: Optional[List[str]] = None) -> List[str]:
    """Return the hashes, by default those of the job's manifest, that the store lacks or holds damaged."""
    if hashes is None:
        hashes = [entry[0] for entry in files.read_json(f"{folder}/{paths.MANIFEST}")["files"].values()]
    os.makedirs(blobs.folder(folder), 0o700, exist_ok=True)
    with _lock(folder, fcntl.LOCK_SH):  # A prune that began before the manifest was there must end first.
        return [digest for digest in sorted(set(hashes)) if not blobs.is_sound(folder, digest)]


@wire.endpoint
def prune(folder: str, needed: Iterable[str] = ()) -> None:
    """After the job in `folder` is removed, drop the contents that no other job names and that are not `needed`."""
    store, jobs = blobs.folder(folder), os.path.dirname(folder)
    if not files.list_folder(store):
        return
    with _lock(folder, fcntl.LOCK_EX):
        unused = set(files.list_folder(store)).difference(needed)
        for job_id in files.list_folder(jobs):
            try:
                manifest = files.read_json(f"{jobs}/{job_id}/{paths.MANIFEST}")
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (GpuhopError, OSError):
                return  # What that job needs is unknown.
            unused.difference_update(entry[0] for entry in manifest["files"].values())
        for name in unused:
            # A temporary file is named for its job, and is in use for as long as that job exists.
            if not (name.startswith(".") and os.path.exists(f"{jobs}/{name.rpartition('.')[2]}")):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{store}/{name}")


@contextlib.contextmanager
def _lock(folder: str, kind: int) -> Iterator[None]:
    """Lock the blob store for this block.

    Go on without the lock where the disk is full or has no locks. The runner still checks each blob that it unpacks.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            fcntl.flock(stack.enter_context(open(f"{blobs.folder(folder)}.lock", "a+b")), kind)
        yield
