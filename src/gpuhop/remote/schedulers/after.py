"""These functions decide, from a scheduler's answer, what the jobs that `--after` names mean for one that waits."""

from typing import Callable, List, NamedTuple, Optional, Sequence

from ..jobdir import dependencies, paths, shard_state
from ..jobdir.dependencies import Dependency
from ..jobdir.result import CANCELLED, Outcome
from ..jobdir.shard_state import JobState, ShardState
from ..system.causes import Cause
from .base import NativeState, Phase, Scheduler

LookUp = Callable[[ShardState], Optional[NativeState]]  # One that is too new for the scheduler's answer is QUEUED.


class DependencyState(NamedTuple):
    """This says what a job still waits for, or why it can never start."""

    awaited: List[Dependency]
    native_ids: List[str]  # Of their scheduler jobs that have not ended.
    failure: Optional[str] = None
    replaced: Optional[Dependency] = None  # One that was resumed or removed since, which hides how it had ended.


def state_of(folder: str, wanted: Sequence[Dependency], scheduler: Scheduler, look_up: LookUp) -> DependencyState:
    """Return the state of the dependencies of the job in that folder."""
    found = DependencyState([], [])
    for dependency in wanted:
        job = shard_state.job_state(dependency.folder(folder))
        if job.error or job.submission > dependency.submission:
            found = found._replace(replaced=dependency)
        live = []
        for shard in job.shards:
            native = look_up(shard)
            if native and native.phase is not Phase.ENDED:
                live.append(paths.array_name(native.id))
                continue
            ending = _ending(job, shard, native, scheduler, look_up)
            if ending.state != "succeeded":
                return found._replace(failure=dependencies.failure_reason(dependency, ending))
        if live:
            found.awaited.append(dependency)
            found.native_ids.extend(dict.fromkeys(live))
    return found


def _ending(
    job: JobState, shard: ShardState, native: Optional[NativeState], scheduler: Scheduler, look_up: LookUp
) -> Outcome:
    """Return how a shard has ended that the scheduler no longer runs."""
    own = shard.own_ending
    failure = scheduler.failures.get(native.state) if native else None
    if own is None and shard.is_cancelled:
        return CANCELLED
    if own is None and shard.has_missed_tasks:
        return Outcome("failed", "tasks that were added to it have not been submitted")
    if own is None and job.dependencies:
        earlier = state_of(shard.folder, job.dependencies, scheduler, look_up).failure
        if earlier:
            return Outcome("cancelled", earlier, Cause.DEPENDENCY_FAILED)
    if own is None and native and native.state == scheduler.success_state:  # Shared storage may lag.
        return Outcome("succeeded", None)
    return (own if own and own.state != "succeeded" else failure or own) or Outcome("lost", None)
