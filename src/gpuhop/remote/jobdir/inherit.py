"""Copy a job's outputs into the job that is `--from` it."""

import os
import shutil
import stat
from typing import Dict, List, Optional

from ..system import files, wire
from ..system.errors import GpuhopError
from ..system.shared_lock import SharedLock
from . import paths, starts
from .outputs import written
from .spec import Job, read_job


@wire.endpoint
def copy_outputs(source: str, folder: str) -> List[str]:
    """Copy each task's files to the task that matches it. The new job will put its own code on top.

    Return the outputs that its snapshot will hide with a version from before the old job ran. After --after, none is.
    """
    job = read_job(folder)
    new_numbers = None
    if job.matched is not None:
        new_numbers = {str(old + n): str(new + n) for new, old, count in job.matched for n in range(count)}
    for path, info in written(source):
        name = _renumbered(path, new_numbers)
        if name and (stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)):
            copy = f"{folder}/{name}" if name.startswith(paths.OUT + "/") else f"{folder}/{paths.SEED}/{name}"
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            if stat.S_ISLNK(info.st_mode):
                os.symlink(_new_link_target(os.readlink(f"{source}/{path}"), source, folder, new_numbers), copy)
            else:
                shutil.copy2(f"{source}/{path}", copy)
    if new_numbers and job.done:
        _carry_logs(source, folder, job, new_numbers)
    newer = _newer_than_snapshot(source, folder) if job.snapshot else []
    if newer and job.parent in job.after:
        files.write_atomically(f"{folder}/{paths.NEWER_THAN_SNAPSHOT}", files.pack({"files": newer}))
        return []
    return newer


def copy_outputs_once(folder: str, parent: str) -> None:
    """Copy the outputs of a job beside this one, unless another shard or an earlier start has."""
    source, marker_file = f"{os.path.dirname(folder)}/{parent}", f"{folder}/{paths.INHERITED}"
    with SharedLock(f"{marker_file}.lock").held():
        if os.path.exists(marker_file):
            return
        if not os.path.isdir(source):
            raise GpuhopError(f"--from: job {parent} was removed before its outputs could be copied")
        # No task has run yet, but a copy may have been cut short, and --on-end may have unpacked the snapshot.
        for name in (paths.OUT, paths.SEED, paths.CODE):
            shutil.rmtree(f"{folder}/{name}", ignore_errors=True)
        copy_outputs(source, folder)
        files.write_atomically(marker_file, b"")


def _newer_than_snapshot(source: str, folder: str) -> List[str]:
    """Return the files that the old job has rewritten, and that the snapshots of both jobs have in the same version."""
    if not os.path.exists(f"{source}/{paths.MANIFEST}"):
        return []
    old, new = (files.read_json(f"{each}/{paths.MANIFEST}")["files"] for each in (source, folder))
    unchanged = (path for path, (digest, *_) in new.items() if path in old and old[path][0] == digest)
    return [path for path in unchanged if os.path.isfile(f"{folder}/{paths.SEED}/{paths.CODE}/{path}")]


def _renumbered(path: str, new_numbers: Optional[Dict[str, str]]) -> Optional[str]:
    """Return the path in the new job, or None for a file of a task that it does not have."""
    top, task, *rest = (path + "/").split("/")
    if new_numbers is None or top not in (paths.OUT, paths.WORK) or not task.isdigit():
        return path
    return "/".join([top, new_numbers[task], *rest[:-1]]) if task in new_numbers else None


def _new_link_target(target: str, source: str, folder: str, new_numbers: Optional[Dict[str, str]]) -> str:
    """Return a link's new target: one that pointed into the old job's folder points to the copy."""
    if not target.startswith(source + "/"):
        return target
    name = _renumbered(target[len(source) + 1 :], new_numbers)
    return f"{folder}/{name}" if name else target


def _carry_logs(source: str, folder: str, job: Job, new_numbers: Dict[str, str]) -> None:
    """Copy the last log of each task that has succeeded in the old job, and so will not run again."""
    done = {str(task) for first, last in job.done for task in range(first, last + 1)}
    last_attempts: Dict[int, int] = {}
    for name in files.list_folder(f"{source}/{paths.LOGS}"):
        task, attempt = (name.split(".") + [""])[:2]
        if new_numbers.get(task) in done:
            number = int(attempt) if attempt.isdigit() else paths.CARRIED_OVER
            last_attempts[int(task)] = max(number, last_attempts.get(int(task), number))
    os.makedirs(f"{folder}/{paths.LOGS}", exist_ok=True)
    attempts = starts.replay(source, read_job(source), None, starts.list_starts(source)).attempts
    for former, number in last_attempts.items():
        if number < attempts[former] - 1:  # The attempt that succeeded printed nothing, and so has no log.
            continue
        copy = paths.task_log(int(new_numbers[str(former)]), paths.CARRIED_OVER)
        shutil.copy2(f"{source}/{paths.task_log(former, number)}", f"{folder}/{copy}")
