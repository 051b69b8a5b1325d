"""These functions decide a shard's state from what Run:ai and the job folder say. Run:ai gives no exit codes."""

import re

from ...remote.jobdir.result import RUNNING, STARTING, Outcome
from ...remote.jobdir.shard_state import ShardState
from ...remote.schedulers.runai import RunaiShard, Workload
from ...remote.system import formatting
from ...remote.system.causes import Cause
from .. import state
from ..pods.request import is_lasting_pull_error

ENDED = ("succeeded", "completed", "failed", "deleted", "timedout", "stopped", "error", "oomkilled", "evicted")

_BAD_IMAGE = re.compile(r"ImagePullBackOff|ErrImage|InvalidImageName|Back-off pulling image|Failed to pull image", re.I)
_BAD_NAME = re.compile(r"ErrImageNeverPull|InvalidImageName", re.I)


def has_final_result(shard: ShardState) -> bool:
    """Tell whether the runner has written a result that does not ask for a requeue."""
    return shard.result is not None and not shard.asks_for_requeue


def is_unsettled(shard: RunaiShard) -> bool:
    """Tell whether a submitted shard has no final state yet, so that Run:ai must be asked."""
    return bool(shard.state.submission and not shard.saved and not has_final_result(shard.state))


def is_working(shard: RunaiShard) -> bool:
    """Tell whether the shard's runner has started and has not ended."""
    return bool(shard.state.summary and not shard.state.result and not shard.saved)


def is_over(workload: Workload | None) -> bool:
    """Tell whether a workload has ended, or can never start because of its image."""
    return workload is not None and (workload.phase in ENDED or _has_bad_image(workload))


def outcome_of(shard: RunaiShard, workload: Workload | None, outage: str | None) -> Outcome:
    """Return the state of a shard. `outage` is runai's error, if it gave no answer."""
    own = shard.state
    if has_final_result(own):
        outcome = _of_ended(own, None)
    elif workload and not is_over(workload):
        outcome = _of_live(shard, workload)
    elif not workload and outage and own.submission:
        outcome = Outcome("unknown", outage)
    elif not workload and not own.is_cancelled and not own.has_started and shard.is_new:
        outcome = STARTING
    else:
        outcome = _of_ended(own, workload)
    return outcome._replace(native_id=own.name if own.submission else None)


def _of_live(shard: RunaiShard, workload: Workload) -> Outcome:
    if is_working(shard) and workload.phase in ("running", "degraded", "updating", "terminating"):
        return RUNNING
    if workload.phase == "running" or (is_working(shard) and workload.phase == "initializing"):
        return STARTING
    reason = f"Run:ai says {workload.phase}"
    if workload.detail:
        reason += f": {workload.detail}"
    return Outcome("queued", f"requeued; {reason}" if shard.state.has_started else reason)


def _of_ended(shard: ShardState, workload: Workload | None) -> Outcome:
    output, without_runner = shard.log_tail, Outcome("lost", "Run:ai does not know it, and it never started")
    if workload:
        output = output or workload.said or workload.detail
        hint = "can the pods see the root of the target?"
        without_runner = state.with_output("failed", "the runner did not start", output or hint)
    ending = state.Ending(
        without_runner,
        failure=_failure(workload) if workload else None,
        has_succeeded=workload is not None and workload.phase in ("succeeded", "completed"),
        output=output,
        vanished="its pod ended",
    )
    return state.of_ended(shard, ending, is_run=True)


def _failure(workload: Workload) -> Outcome | None:
    """Return the failure that Run:ai itself reports, if any."""
    if _has_bad_image(workload):
        return Outcome("failed", f"its image cannot be pulled: {workload.detail or workload.phase}", Cause.IMAGE_PULL)
    if workload.is_oom or workload.phase == "oomkilled":
        return Outcome("oom", formatting.OUT_OF_MEMORY)
    if workload.phase == "timedout":
        return Outcome("timeout", "Run:ai ended it at the project's time limit")
    return None


def fails_to_pull(workload: Workload) -> bool:
    return bool(_BAD_IMAGE.search(f"{workload.phase} {workload.detail}"))


def may_recover(workload: Workload) -> bool:
    """Tell whether a failed pull may work when it is tried again."""
    return not (_BAD_NAME.search(f"{workload.phase} {workload.detail}") or is_lasting_pull_error(workload.detail))


def _has_bad_image(workload: Workload) -> bool:
    return fails_to_pull(workload) and not workload.may_recover
