"""These functions stop jobs, or single tasks of a sweep."""

from collections.abc import Sequence

from ..model.log import log
from ..model.status import Record, Status
from ..remote.jobdir.changes import Change
from ..remote.jobdir.journal import CANCELLED, DONE, FAILURES, TASK_STATES
from ..remote.system.errors import GpuhopError, explain_any
from . import changing, query
from .handle import JobHandle


def cancel(wanted: Sequence[Record]) -> list[Status | None]:
    """Stop each job, and return its last status; or None, with the error logged, if it may still run."""
    # Waiting jobs first, or they would start on the GPUs that the others give up.
    states = {status.record.id: status.state for status in query.statuses(wanted)}
    ended: dict[str, Status] = {}
    for record in sorted(wanted, key=lambda record: states[record.id] != "queued"):
        try:
            if record.id not in ended:
                ended[record.id] = _cancel_one(JobHandle(record))
        except (GpuhopError, OSError) as error:
            log.error(f"cannot cancel job {record.id}: {explain_any(error)}")
    return [ended.get(record.id) for record in wanted]


def cancel_tasks(handle: JobHandle, tasks: Sequence[int]) -> Status:
    """Stop or withdraw those tasks of a sweep, wait until their processes are gone, and return the job's status."""
    ledger, wanted = handle.progress.ledger, sorted(set(tasks))
    while True:
        status = changing.status_for_change(handle, "cancel --task")
        for task in wanted:
            handle.check_task(task)
        # A resume that is still queued is about to run failed tasks again, and any task that it names.
        ended = () if "queued" in status.shards else (*DONE, *FAILURES)
        open_tasks = [task for task in wanted if ledger.states[task] not in ended]
        change = Change(len(handle.progress.changes) + 1, ledger.total, cancelled=open_tasks)
        if not open_tasks or changing.store(handle, change):
            break
    had_others = status.tasks.cancelled < status.tasks.total
    if open_tasks:
        status = changing.await_runners(handle, change.number, lambda: ledger.running.keys().isdisjoint(open_tasks))
    if had_others and status.tasks.cancelled == status.tasks.total and not status.has_ended:
        status = handle.cancel()  # It need not wait in a queue just to end.
    for task in wanted:
        state = TASK_STATES[ledger.states[task]]
        if ledger.states[task] == CANCELLED:
            log.info(f"task {task} is cancelled")
        elif ledger.states[task] in (*DONE, *FAILURES):
            log.info(f"task {task} had already ended: {state}")
    if status.state == "lost":
        log.warning(
            f"the job's runner is lost, so its tasks may still be running. To end all: gpuhop cancel {status.record.id}"
        )
    return status


def _cancel_one(handle: JobHandle) -> Status:
    """Cancel one job and log how it ended. For a shell, also download its files."""
    status = handle.cancel()
    if status.state == "unknown":
        raise GpuhopError(f"it was told to stop, but its state is unknown: {status.reason}")
    outcome = "is cancelled" if status.state == "cancelled" else f"had already ended: {status.state}"
    log.info(f"job {status.record.id} {outcome}")
    if status.starts and handle.job.keeps_edits:
        handle.finish(status)
    return status
