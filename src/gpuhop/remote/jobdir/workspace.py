"""These functions make the folders that tasks work in: the unpacked snapshot, and a task's own copy of it."""

import contextlib
import os
from typing import List, NamedTuple

from ..system import files
from ..system.errors import GpuhopError
from . import paths
from .spec import Job

# The copy is made by the task's own process, so that a large one holds up no other slot.
_COPY_AND_RUN = """set -e
if [ ! -d "$2" ]; then mkdir -p "$3"; cp -fpPR "$1/." "$3"; mv "$3" "$2"; fi
cd "$2/$4"; shift 4; exec "$@"
"""


def root(job_folder: str) -> str:
    """Return the target's root, given a job folder under it."""
    return os.path.dirname(os.path.dirname(job_folder))


def workdir(folder: str, job: Job) -> str:
    return os.path.normpath(os.path.join(folder, paths.CODE, job.workdir)) if job.snapshot else job.workdir


def in_own_copy(folder: str, job: Job, task: int, argv: List[str]) -> List[str]:
    """Return a command that makes the task's own copy of the project, if it has none, and runs `argv` there."""
    copy = f"{paths.WORK}/{task}"
    places = [f"{folder}/{paths.CODE}", f"{folder}/{copy}", f"{folder}/{paths.SEED}/{copy}", job.workdir]
    return ["sh", "-c", _COPY_AND_RUN, "gpuhop", *places, *argv]


def own_copy(folder: str, job: Job, task: int) -> "OwnCopy":
    """Return how a task that is forked, and not started by a command, gets its copy of the project."""
    return OwnCopy(in_own_copy(folder, job, task, ["true"]), f"{folder}/{paths.WORK}/{task}/{job.workdir}")


def prepare(folder: str, job: Job) -> None:
    """Create the folders for logs and outputs, and unpack the snapshot unless that has been done."""
    for name in (paths.LOGS, paths.OUT) + ((paths.WORK,) if job.task_dirs else ()):
        os.makedirs(f"{folder}/{name}", exist_ok=True)
    if job.snapshot and not os.path.isdir(f"{folder}/{paths.CODE}"):
        _unpack(folder, job)


def _unpack(folder: str, job: Job) -> None:
    """Build the snapshot from copies of blobs, never links, so that a job cannot overwrite another job's file."""
    import shutil

    from . import blobs

    tmp = f"{folder}/.{paths.CODE}.{os.urandom(4).hex()}"
    manifest = files.read_json(f"{folder}/{paths.MANIFEST}")
    try:
        _begin_with_seed(f"{folder}/{paths.SEED}/{paths.CODE}", tmp)
        if os.path.exists(f"{folder}/{paths.NEWER_THAN_SNAPSHOT}"):
            for path in files.read_json(f"{folder}/{paths.NEWER_THAN_SNAPSHOT}")["files"]:
                del manifest["files"][path]
        for path, (digest, _size, mode, modified) in manifest["files"].items():
            copy = _with_parent(f"{tmp}/{path}")
            blobs.copy(folder, digest, copy, path)
            os.chmod(copy, mode)
            files.set_modified(copy, modified)
        for path, destination in manifest["links"].items():
            os.symlink(destination, _with_parent(f"{tmp}/{path}"))
        for path in manifest["folders"] + ([] if os.path.isabs(job.workdir) else [job.workdir]):
            os.makedirs(f"{tmp}/{path}", exist_ok=True)
        os.rename(tmp, f"{folder}/{paths.CODE}")
    except (GpuhopError, OSError):
        shutil.rmtree(tmp, ignore_errors=True)
        if not os.path.isdir(f"{folder}/{paths.CODE}"):  # Otherwise another shard was quicker.
            raise


def _begin_with_seed(seed: str, tmp: str) -> None:
    """Create `tmp` with the seed in it: the outputs of the job that this one is --from. The snapshot goes on top."""
    import shutil

    if not os.path.isdir(seed):
        os.makedirs(tmp)
        return
    try:  # Links, so that nothing is copied twice, and the seed is still whole if this start is cut short.
        shutil.copytree(seed, tmp, symlinks=True, copy_function=os.link)
    except shutil.Error:
        shutil.rmtree(tmp)
        shutil.copytree(seed, tmp, symlinks=True)


def _with_parent(path: str) -> str:
    """Remove any file at the path, create its parent folder, and return the path."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return path


class OwnCopy(NamedTuple):
    """This says how a task of --task-dirs gets its copy of the project."""

    argv: List[str]  # The command that makes the copy.
    folder: str  # The folder to work in.
