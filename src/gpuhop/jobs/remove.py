"""`remove` deletes many jobs, spares those that run or have unfetched outputs, and goes on after an error."""

import contextlib
from collections.abc import Callable, Sequence
from enum import Enum

from ..model.log import log
from ..model.status import Status
from ..remote.system.errors import GpuhopError, explain_any
from . import query, records
from .handle import JobHandle


class Removal(Enum):
    """A removal says what became of one job."""

    REMOVED = "removed"
    FORGOTTEN = "forgotten"  # It cannot be reached, and only its record is gone.
    SPARED = "spared"  # It may still run.
    FAILED = "failed"  # It has outputs that the user wants to keep, or could not be deleted.


def remove(statuses: Sequence[Status], force: bool, confirm: Callable[[list[Status]], bool] | None) -> list[Removal]:
    """Remove the jobs, and return what became of each. Why one stays is logged.

    `confirm` is asked whether the jobs that have unfetched outputs may go. Without it, they do.
    """
    results = {status.record.id: _obstacle(status, force) for status in statuses}
    removable = [status for status in statuses if results[status.record.id] is None]
    if confirm:
        with_outputs = list(filter(_has_unfetched_outputs, removable))
        if with_outputs and not confirm(with_outputs):
            removable = [status for status in removable if status not in with_outputs]
    removed = [status.record for status in removable if _remove_one(status, force)]
    results.update({record.id: Removal.REMOVED for record in removed})
    for record in {repr(record.target): record for record in removed}.values():
        with contextlib.suppress(GpuhopError, OSError):  # The next `rm` prunes what this one could not.
            JobHandle(record).prune_code()
    return [results[status.record.id] or Removal.FAILED for status in statuses]


def _obstacle(status: Status, force: bool) -> Removal | None:
    """Return None for a job that may be deleted. With `force`, a job that cannot be reached is forgotten here."""
    job_id = status.record.id
    if status.is_unreadable and force:
        records.remove(status.record)
        log.info(f"job {job_id} cannot be reached, so it is forgotten, and its folder is left as it is")
        return Removal.FORGOTTEN
    if status.is_unreadable:
        log.info(f"job {job_id} cannot be reached, so it stays (--force forgets it)")
        return Removal.SPARED
    is_silent = status.state == "unknown" and status.is_elsewhere
    if status.has_ended or (force and is_silent):
        return None
    advice = "If it is dead, add --force" if is_silent else f"Stop it first: gpuhop cancel {job_id}"
    log.info(f"job {job_id} is {status.state}, so it stays. {advice}")
    return Removal.SPARED


def _has_unfetched_outputs(status: Status) -> bool:
    try:
        return JobHandle(status.record).store.has_unfetched_outputs()
    except (GpuhopError, OSError):  # A job that cannot be searched may have some.
        return True


def _remove_one(status: Status, force: bool) -> bool:
    """Delete one job, and tell whether its record is gone. With `force`, a job that cannot be deleted is forgotten."""
    record = status.record
    try:
        JobHandle(record).remove(status)
    except (GpuhopError, OSError) as error:
        is_resumed = query.statuses([record])[0].submission > status.submission
        if is_resumed or not force:
            advice = "" if is_resumed else "\nTo forget it and leave its files, add --force"
            log.error(f"job {record.id} stays: {explain_any(error)}{advice}")
            return False
        records.remove(record)
        log.info(f"job {record.id} is forgotten, and its files are left: {explain_any(error)}")
    return True
