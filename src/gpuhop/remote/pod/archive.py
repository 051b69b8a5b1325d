"""The job archive holds a job's files, for a pod that shares no folder with the client."""

import os
import shutil
import tarfile
from typing import IO, Collection, Iterator, List, Tuple

from ..jobdir import blobs, changes, paths, snapshots, starts
from ..system import files, wire


def pack(folder: str, into: IO[bytes], with_outputs: bool, blobs_there: Collection[str] = (), level: int = 6) -> None:
    """Write the job archive, without the blobs in `blobs_there`.

    `with_outputs` adds what former pods have left, for a pod that starts from an empty disk.
    """
    with tarfile.open(fileobj=into, mode="w:gz", compresslevel=level, dereference=True) as archive:
        for name, packed_as in _contents(folder, with_outputs):
            archive.add(f"{folder}/{name}", f"job/{packed_as}")
        for digest in set(digests(folder)).difference(blobs_there):
            archive.add(f"{blobs.folder(folder)}/{digest}", f"blobs/{digest}")


def digests(folder: str) -> List[str]:
    """Return the digests of the files in the job's snapshot."""
    manifest = starts.read_optional(f"{folder}/{paths.MANIFEST}")
    return [entry[0] for entry in manifest["files"].values()] if manifest else []


@wire.endpoint
def stored_digests(folder: str, manifest: bytes) -> List[str]:
    """Return the digests that need not be sent. The manifest is left here, so that no `rm` prunes them meanwhile."""
    os.makedirs(folder, exist_ok=True)
    if not os.path.exists(f"{folder}/{paths.MANIFEST}"):
        files.write_atomically(f"{folder}/{paths.MANIFEST}", manifest)
    wanted = [entry[0] for entry in files.unpack(manifest, paths.MANIFEST)["files"].values()]
    return sorted(set(wanted).difference(snapshots.missing(folder, wanted)))


def unpack(path: str, folder: str) -> None:
    """Unpack a job archive into the job folder and the blob store.

    A file that is on persistent storage already is kept, unless the client's copy is longer.
    """
    places = {"job": folder, "blobs": blobs.folder(folder)}
    os.makedirs(f"{folder}/{paths.STARTS}", exist_ok=True)
    with tarfile.open(path, "r|gz") as archive:
        for member in archive:
            top, _, name = member.name.partition("/")
            destination = f"{places[top]}/{name}"
            content = archive.extractfile(member)
            is_there = os.path.exists(destination) and os.path.getsize(destination) >= member.size
            if top == "blobs":
                is_there = blobs.is_sound(folder, name)
            if content is None or (is_there and not name.startswith(paths.SEED)):
                continue
            os.makedirs(os.path.dirname(destination), exist_ok=True)
            tmp = f"{os.path.dirname(destination)}/.{os.urandom(6).hex()}.{os.path.basename(folder)}"
            with open(os.open(tmp, os.O_WRONLY | os.O_CREAT, member.mode | 0o644), "wb") as file:
                shutil.copyfileobj(content, file)
            files.set_modified(tmp, member.mtime)
            os.replace(tmp, destination)


def _contents(folder: str, with_outputs: bool) -> Iterator[Tuple[str, str]]:
    """Return the files to pack, each as its name in the job folder and its name in the archive."""
    names = [paths.JOB, paths.TASKS, paths.CALLS, paths.SCRIPT, paths.MANIFEST, paths.PYTHON_ENV, paths.SAMPLER_ENV]
    names += [paths.change(change.number) for change in changes.read(folder)]
    names += [f"{paths.SUBMISSIONS}/{n}" for n in os.listdir(f"{folder}/{paths.SUBMISSIONS}") if n.endswith(".json")]
    names += [
        path(start) for start in starts.list_starts(folder) for path in (paths.owner, paths.journal, paths.summary)
    ]
    pairs = [(name, name) for name in names]
    if with_outputs:  # The seed goes first, so that newer files replace its own.
        pairs += [(paths.SEED, paths.SEED), (paths.OUT, paths.OUT)]
        pairs += [(name, f"{paths.SEED}/{name}") for name in (paths.CODE, paths.WORK)]
    return (pair for pair in pairs if os.path.exists(f"{folder}/{pair[0]}"))
