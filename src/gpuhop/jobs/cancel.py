"""`cancel` stops many jobs, and goes on after one that cannot be stopped."""

from collections.abc import Sequence

from ..model.log import log
from ..model.status import Record, Status
from ..remote.system.errors import GpuhopError, explain_any
from . import query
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
