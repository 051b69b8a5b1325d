"""The folders that tasks work in: the unpacked snapshot, and a task's own copy of it."""

import os
from typing import List

from ..formats import files, paths
from ..formats.errors import GpuhopError
from ..formats.request import Job

# The copy is made by the task's own process, so that a large one holds up no other slot.
_COPY_AND_RUN = """set -e
if [ ! -d "$2" ]; then rm -rf "$2.part"; cp -pPR "$1" "$2.part"; mv "$2.part" "$2"; fi
cd "$2/$3"; shift 3; exec "$@"
"""


def blob_folder(job_folder: str) -> str:
    """File contents by hash, shared by all jobs under one root."""
    return os.path.join(os.path.dirname(os.path.dirname(job_folder)), "blobs")


def workdir(folder: str, job: Job) -> str:
    return os.path.normpath(os.path.join(folder, paths.CODE, job.workdir)) if job.snapshot else job.workdir


def in_own_copy(folder: str, job: Job, task: int, argv: List[str]) -> List[str]:
    places = [f"{folder}/{paths.CODE}", f"{folder}/{paths.WORK}/{task}", job.workdir]
    return ["bash", "-c", _COPY_AND_RUN, "gpuhop", *places, *argv]


def prepare(folder: str, job: Job) -> None:
    for name in (paths.LOGS, paths.OUT) + ((paths.WORK,) if job.task_dirs else ()):
        os.makedirs(f"{folder}/{name}", exist_ok=True)
    if job.snapshot and not os.path.isdir(f"{folder}/{paths.CODE}"):
        _unpack(folder, job)
    if not os.path.isdir(workdir(folder, job)):
        raise GpuhopError(f"the working folder {workdir(folder, job)} does not exist on {os.uname().nodename}")


def _unpack(folder: str, job: Job) -> None:
    """Copies, never links: a job that overwrites a file must not change another job's."""
    import shutil

    draft = f"{folder}/.{paths.CODE}.{os.urandom(4).hex()}"
    manifest = files.read_json(f"{folder}/{paths.MANIFEST}")
    try:
        os.makedirs(draft)
        for path, (digest, _size, mode, modified) in manifest["files"].items():
            copy = _with_parent(f"{draft}/{path}")
            shutil.copyfile(f"{blob_folder(folder)}/{digest}", copy)
            os.chmod(copy, mode)
            os.utime(copy, (modified, modified))
        for path, destination in manifest["links"].items():
            os.symlink(destination, _with_parent(f"{draft}/{path}"))
        for path in manifest["folders"] + ([] if os.path.isabs(job.workdir) else [job.workdir]):
            os.makedirs(f"{draft}/{path}", exist_ok=True)
        os.rename(draft, f"{folder}/{paths.CODE}")
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not os.path.isdir(f"{folder}/{paths.CODE}"):  # Otherwise another shard was quicker.
            raise


def _with_parent(path: str) -> str:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return path
