"""This module updates a running job's copy of the project. Nothing that was edited there is lost."""

import contextlib
import os
import time
from typing import List, NamedTuple, Optional

from ..jobdir import blobs, paths
from ..system import files, wire
from ..system.files import Json


class Synced(NamedTuple):
    """This is the result of `apply`."""

    manifest: Json  # As it now stands.
    changed: int  # The number of files.
    set_aside: List[str]  # The new names of files that had been edited in the job.


@wire.endpoint
def apply(folder: str, manifest: Json) -> Synced:
    """Make the job's copy match the manifest, whose contents must be in the store."""
    old, top = files.read_json(f"{folder}/{paths.MANIFEST}"), f"{folder}/{paths.CODE}"
    changed, set_aside = 0, []
    for path, entry in old["files"].items():
        if path not in manifest["files"] and _is_as_sent(f"{top}/{path}", entry):
            os.unlink(f"{top}/{path}")
            changed += 1
    for path, destination in old["links"].items():
        if manifest["links"].get(path) != destination and os.path.islink(f"{top}/{path}"):
            os.unlink(f"{top}/{path}")
    for path, destination in manifest["links"].items():
        if old["links"].get(path) != destination:
            set_aside += _clear_path(top, path, None, "")
            os.symlink(destination, f"{top}/{path}")
            changed += 1
    for path, (digest, size, mode, _) in manifest["files"].items():
        former = old["files"].get(path)
        if former and (former[0], former[2]) == (digest, mode):
            manifest["files"][path] = former
            continue
        # Python and make know a changed file by its time, to the second.
        modified = max(int(time.time()), former[3] + 1 if former else 0)
        blobs.copy(folder, digest, f"{folder}/.synced", path)
        set_aside += _clear_path(top, path, former, digest)
        os.replace(f"{folder}/.synced", f"{top}/{path}")
        os.chmod(f"{top}/{path}", mode)
        files.set_modified(f"{top}/{path}", modified)
        manifest["files"][path] = [digest, size, mode, modified]
        changed += 1
    files.write_atomically(f"{folder}/{paths.MANIFEST}", files.pack(manifest))
    return Synced(manifest, changed, set_aside)


def _clear_path(top: str, path: str, sent: Optional[List[object]], digest: str) -> List[str]:
    """Clear a path for a new file, and create its folders.

    Return the new name of what was in the way, if that was worth keeping.
    """
    full = f"{top}/{path}"
    parent = os.path.dirname(path)
    if not os.path.isdir(f"{top}/{parent}"):
        moved = _clear_path(top, parent, None, "")
        os.mkdir(f"{top}/{parent}")
        return moved
    with contextlib.suppress(OSError):
        os.rmdir(full)
    if not os.path.lexists(full):
        return []
    if _is_as_sent(full, sent) or (os.path.isfile(full) and blobs.digest_of(full) == digest):
        os.unlink(full)
        return []
    number = 1
    while os.path.lexists(f"{full}.edited-{number}"):
        number += 1
    os.rename(full, f"{full}.edited-{number}")
    return [f"{path}.edited-{number}"]


def _is_as_sent(path: str, entry: Optional[List[object]]) -> bool:
    """Tell whether a file still has the content that its manifest entry records."""
    return entry is not None and os.path.isfile(path) and not os.path.islink(path) and blobs.digest_of(path) == entry[0]
