"""These functions store a change to a sweep, and wait for its runners to take it up."""

import os
import time
from collections.abc import Callable

from ..model.log import log
from ..model.status import Status
from ..remote.jobdir import changes
from ..remote.jobdir.changes import Change
from ..remote.system.errors import GpuhopError
from ..transport import Unreachable
from .handle import JobHandle

_SECONDS_TO_ANSWER = 90.0  # NFS may hide a new file for a minute.


def status_for_change(handle: JobHandle, command: str) -> Status:
    """Return the status of a sweep, or refuse a job whose tasks `command` cannot change."""
    job_id, status = handle.record.id, handle.status()
    if handle.record.kind != "sweep":
        raise GpuhopError(f"`{command}` is for the tasks of a sweep, and job {job_id} is a run")
    if status.is_unreadable or not status.shards or status.state == "unknown":
        raise GpuhopError(f"job {job_id} cannot be changed while it is {status.state}: {status.reason}")
    if not handle.job.takes_changes:
        raise GpuhopError(
            f"job {job_id} keeps the runner of an earlier gpuhop, which does not support `{command}`. "
            f"Start a new sweep; with --from {job_id} --unfinished it skips the tasks that have succeeded"
        )
    return status


def store(handle: JobHandle, change: Change, rows: bytes = b"") -> bool:
    """Put a change in the job folder. Return False if another command has changed the job first."""
    change = change._replace(token=os.urandom(8).hex())
    try:
        return handle.store.call(changes.write, change, rows)
    except Unreachable:  # The token makes this a no-op if the first request arrived.
        return handle.store.call(changes.write, change, rows)


def await_runners(handle: JobHandle, number: int, is_done: Callable[[], bool] = lambda: True) -> Status:
    """Wait until every runner that is at work has taken up that change and `is_done`, and return the status.

    A shard that has ended too early for the tasks that were added is submitted again.
    """
    behind: list[str] = []  # The states of the shards that have not taken it up.
    deadline = time.monotonic() + _SECONDS_TO_ANSWER
    for status in handle.watch():
        if status.needs_submit and status.submission and status.tasks.total > handle.job.total:
            handle.advance()
            continue
        taken = handle.progress.ledger.changes_taken
        behind = [state for shard, state in enumerate(status.shards) if taken.get(shard, 0) < number]
        is_running = status.state == "running" and not status.stage
        if not is_running or ("running" not in behind and is_done()):
            break
        if "running" in behind and time.monotonic() > deadline:
            log.warning(f"the runner of job {handle.record.id} has not answered yet. The change is stored for it")
            break
    if handle.store.is_mirror and "queued" in behind:
        log.warning(
            "a pod that is already queued learns of the change only from a client, once it runs. "
            f"Keep one there: gpuhop wait {handle.record.id}"
        )
    return status
