"""This module works out the result of a start, from its tasks and from why it was stopped."""

from typing import NamedTuple, Optional

from ...jobdir.batch_script import has_own_allocation
from ...jobdir.journal import Ledger
from ...jobdir.result import ALL_CANCELLED, Result
from ...jobdir.spec import Job, Settings
from ...jobdir.starts import Start
from ...system import formatting
from ...system.causes import Cause


class Stop(NamedTuple):
    """This says why a start is being stopped, and which signal its tasks get first."""

    state: str
    reason: str
    cause: Optional[Cause]
    signal: str = "SIGTERM"


def result(
    start: Start,
    job: Job,
    settings: Settings,
    ledger: Ledger,
    stop: Optional[Stop],
    failed_node: Optional[int],
    expects_calls: bool,
) -> Result:
    """Return a start's result. One that is stopped while it `expects_calls` has not succeeded, whatever it has done."""
    counts = ledger.counts(start.shard)
    if counts.cancelled == ledger.total and not expects_calls:
        return Result("cancelled", ALL_CANCELLED.reason, None, ALL_CANCELLED.cause)
    if counts.done == counts.total and not expects_calls:
        return Result("succeeded", None, 0)
    task = ledger.status(start.shard, 0.0)
    if task.cause and (job.kind == "run" or settings.stage):  # This outranks a smoke stage that was about to pass.
        cause = Cause(task.cause)
        return Result("failed", _reason_of_watch(cause, settings), 1, cause)
    if stop:
        return Result(stop.state, stop.reason, None, stop.cause, failed_node=failed_node or 0)
    is_one_script = has_own_allocation(job) or (job.script and job.kind == "run")
    if is_one_script and task.state == "timeout":
        return Result("timeout", _script_timeout_reason(settings), None)
    if job.kind == "sweep" and not settings.stage:
        return Result("failed", counts.shortfall(), 1)
    if task.state == "oom":
        return Result("oom", formatting.OUT_OF_MEMORY, task.exit_code or None)
    if task.state == "failed" and task.exit_code:
        return Result("failed", formatting.exit_code(task.exit_code), task.exit_code)
    return Result("failed", "its task was stopped before it finished", None)


def _reason_of_watch(cause: Cause, settings: Settings) -> str:
    if cause is Cause.DIVERGED:
        return "its loss is no longer finite"
    return formatting.idle_task(settings.task_idle or 0)


def _script_timeout_reason(settings: Settings) -> str:
    """Return why a script counts as timed out, although it may have exited by itself."""
    seconds = settings.task_time or settings.time
    limit = f"its time limit of {formatting.duration(seconds)}" if seconds else "its time limit"
    if "signal" in (settings.directives or {}):
        return f"ended after its --signal had warned of {limit}, so it counts as unfinished"
    return f"reached {limit}"
