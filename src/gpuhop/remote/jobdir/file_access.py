"""These endpoints read and write files on a target, and create and remove job folders."""

import os
import stat
from typing import Dict, List, Optional, Tuple

from ..system import files, login, processes, wire
from ..system.errors import GpuhopError
from . import paths, submissions
from .spec import Submission

_NOBODY = 65534


@wire.endpoint
def read(path: str, offset: int = 0, limit: int = 1 << 20) -> Optional[bytes]:
    """Return up to `limit` bytes of a file, or None if it does not exist. A negative offset counts from the end."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) + offset) if offset < 0 else offset)
            return file.read(limit)
    except FileNotFoundError:
        return None


@wire.endpoint
def locate(typed: List[str], base: Optional[str]) -> List[Tuple[str, bool]]:
    """Return each path made absolute, and whether it exists. Relative paths start from `base`, if it is given."""
    found = (login.expand(path if base is None or path[:1] in "~$" else os.path.join(base, path)) for path in typed)
    return [(path, os.path.exists(path)) for path in found]


@wire.endpoint
def is_private(folder: str) -> bool:
    """Tell whether the folder is this user's, and nobody else can write in it."""
    info = os.stat(folder)
    owners = (os.getuid(),) if os.getuid() else (0, _NOBODY)  # NFS maps a pod's root to the user nobody.
    return info.st_uid in owners and not info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def not_private(folder: str) -> GpuhopError:
    return GpuhopError(f"{folder} is not yours alone, so nothing in it is unpickled")


@wire.endpoint
def put(path: str, data: bytes, mode: int = 0o666) -> None:
    files.write_atomically(path, data, mode=mode)


@wire.endpoint
def create_job(folder: str, runner: str, contents: Dict[str, bytes], pending: Submission) -> None:
    """Create a job folder with the runner, the given files, and `pending` as submission 0."""
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    os.mkdir(folder, 0o700)
    for name in (paths.SUBMISSIONS, paths.STARTS):
        os.mkdir(f"{folder}/{name}")
    try:
        os.link(runner, f"{folder}/{paths.RUNNER}")
    except OSError:
        files.write_atomically(f"{folder}/{paths.RUNNER}", files.read_bytes(runner))
    for name, data in contents.items():
        files.write_atomically(f"{folder}/{name}", data)
    # For as long as this process lives, others see a job that is being submitted, and not one that is lost.
    files.write_atomically(
        f"{folder}/{paths.submission(0)}", files.pack(dict(pending.to_json(), submitter=processes.identity()))
    )


@wire.endpoint
def remove_job(folder: str, job_id: str, newest: Optional[int] = None) -> None:
    """Remove a job folder. With `newest`, refuse a job that has had a later submission than that."""
    if os.path.basename(folder) != job_id:
        raise GpuhopError(f"{folder} is not the folder of job {job_id}, so it was left alone")
    hidden = f"{os.path.dirname(folder)}/.{job_id}"
    if os.path.exists(hidden):  # An earlier removal was cut short.
        _remove_tree(hidden)
    if os.path.islink(folder):
        os.unlink(folder)
    elif os.path.exists(folder):
        mounts = _mounts_under(os.path.realpath(folder))
        if mounts:
            raise GpuhopError(f"{mounts[0]} is a mount point, so nothing was removed. Unmount it first")
        # Under another name it cannot be resumed while it is half gone.
        os.rename(folder, hidden)
        try:
            submissions.check_is_newest(hidden, newest)
            _remove_tree(hidden)
        except BaseException:
            os.rename(hidden, folder)
            raise


def _mounts_under(folder: str) -> List[str]:
    try:
        table = files.read_bytes("/proc/self/mounts")
    except OSError:
        return []
    points = (os.fsdecode(line.split()[1].replace(b"\\040", b" ")) for line in table.splitlines())
    return [point for point in points if point.startswith(folder + "/")]


def _remove_tree(folder: str) -> None:
    """Remove a folder and its contents, even those that a task made read-only. No link is followed."""
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(folder, stat.S_IRWXU)
    for entry in os.scandir(folder):
        if entry.is_dir(follow_symlinks=False):
            _remove_tree(entry.path)
        else:
            os.unlink(entry.path)
    os.rmdir(folder)
