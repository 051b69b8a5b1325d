"""`of_job` downloads the traces that `--profile` recorded."""

import os
from collections.abc import Callable

from ...jobs import fetch
from ...jobs.handle import JobHandle
from ...remote.jobdir import paths, profiles
from ...remote.system.errors import GpuhopError


def of_job(handle: JobHandle, task: int | None, warn: Callable[[str], None]) -> str:
    """Download the traces of one task, and return the local folder that holds them."""
    record = handle.record
    if task is None and record.total > 1:
        raise GpuhopError(f"job {record.id} is a sweep. Choose a task with --task N, from 0 to {record.total - 1}")
    handle.check_task(task or 0)
    status = handle.status_or_unknown()
    inside = f"{paths.OUT}/{task or 0}/{profiles.FOLDER}"
    # Traces are among the files that a job keeps, so they need no glob. Matching one on a volume would rent a pod.
    globs = None if handle.store.is_mirror and status.has_ended else [f"{inside}/*.json*"]
    fetched = fetch.fetch(handle.store, record, globs, None, status.has_ended)
    for name in fetched.missed:
        warn(f"{name} could not be downloaded: it kept changing, or is gone")
    folder = f"{fetched.folder}/{inside}"
    if not os.path.isdir(folder):
        when = "" if status.has_ended else " yet"
        raise GpuhopError(f"job {record.id} has no trace{when}. `gpuhop run --profile -- COMMAND` records one")
    return folder
