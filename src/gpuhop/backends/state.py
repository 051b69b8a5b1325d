"""These functions decide the state of a shard, from its folder and from what a scheduler says, and of a whole job."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from ..model.status import ACTIVE_STATES, Record, Status, unknown
from ..remote.jobdir.result import CANCELLED, STARTING, Outcome, Summary, of_whole_job
from ..remote.jobdir.shard_state import JobState, Liveness, ShardState
from ..remote.system.causes import Cause, cause_in_output

DAMAGED = Outcome("lost", "its journal is damaged")

_HAS_NEW_TASKS = Outcome(
    "queued", "tasks were added after its end; only a client can submit them, as `gpuhop wait` does", needs_submit=True
)
_NOT_VISIBLE = Outcome(
    "lost", "the scheduler says that it completed, but its result cannot be seen", Cause.RESULT_NOT_VISIBLE
)


class Ending(NamedTuple):
    """An ending is what a scheduler or a service knows about a shard that no longer runs."""

    without_runner: Outcome  # What holds if no runner started, and nothing else is known.
    failure: Outcome | None = None  # A failure that it reports itself, such as a time limit.
    remark: str = ""  # That failure, as it is mentioned beside a sweep whose tasks all succeeded.
    has_succeeded: bool = False
    output: str | None = None  # The last line that the job printed.
    vanished: str = "its runner died"  # What became of a start that left no result.


def of_plain_runner(shard: ShardState) -> Outcome:
    """Return the state of a shard where there is no scheduler to ask."""
    pid = shard.summary.pid if shard.summary and shard.summary.pid else shard.pid
    return _of_plain_runner(shard)._replace(native_id=str(pid) if pid else None)


def of_ended(shard: ShardState, ending: Ending, is_run: bool) -> Outcome:
    """Return the state of a shard that a scheduler or a service has finished with.

    The scheduler's failure overrides exit code 0, but its success never overrides the runner's failure.
    """
    own = _as_outcome(shard.result) if shard.result else None
    if _is_cancelled(shard) and not (own and own.state in ("succeeded", "failed")):
        return CANCELLED
    if failure := ending.failure:
        if own and own.state == "succeeded" and not is_run:
            return own._replace(reason=f"every task succeeded, but {ending.remark}")
        if own and own.state == failure.state:
            return own
        if own and failure.state == "oom":
            return failure._replace(exit_code=own.exit_code or None)
        return failure._replace(cause=failure.cause or cause_in_output(failure.reason))
    if own:
        return own
    if shard.is_damaged:
        return DAMAGED
    if ending.has_succeeded:
        return _NOT_VISIBLE
    if shard.has_started:
        return with_output("lost", f"{ending.vanished} and left no result", ending.output)
    return ending.without_runner


def with_output(state: str, reason: str, output: str | None) -> Outcome:
    """Return an outcome whose reason ends with what a program printed, if it printed anything."""
    return Outcome(state, f"{reason}: {output}" if output else reason, cause_in_output(output))


def combine(record: Record, job: JobState, outcomes: Sequence[Outcome]) -> Status:
    """Return the status of a job, given the outcome of each of its shards."""
    if job.error:
        status = unknown(record, job.error)
        return status._replace(state="lost") if job.is_gone else status._replace(is_unreadable=True)
    shards = job.shards
    outcomes = [_with_missed_tasks(shard, outcome) for shard, outcome in zip(shards, outcomes, strict=True)]
    tasks, outcome = of_whole_job([shard.tasks for shard in shards], outcomes)
    summaries = [shard.summary for shard in shards if shard.summary]
    newest = max(shards, key=lambda shard: (shard.submission, shard.shard))
    return Status(
        record=record,
        state=outcome.state,
        reason=outcome.reason,
        cause=outcome.cause,
        counted=tasks,
        exit_code=outcome.exit_code,
        native_id=outcomes[newest.shard].native_id,
        submission=job.submission,
        starts=tuple(name for shard in shards for name in shard.starts),
        shards=tuple(each.state for each in outcomes),
        seconds=_seconds(summaries, outcome.state == "running"),
        updated=max((summary.updated for summary in summaries), default=0.0),
        # A result can show up late on shared storage, and a preempted job can come back.
        is_final=outcome.state not in (*ACTIVE_STATES, "lost", "preempted")
        and all(shard.has_started or shard.is_cancelled or shard.is_carried_over for shard in shards),
        needs_submit=tuple(number for number, each in enumerate(outcomes) if each.needs_submit),
        must_notify=job.must_notify,
        changes=shards[0].changes,
    )


def _with_missed_tasks(shard: ShardState, outcome: Outcome) -> Outcome:
    """Return the state of a shard that may have run out of tasks just before more were added."""
    has_run_out = outcome.state == "succeeded" or (outcome.state == "failed" and outcome.exit_code)
    if not (has_run_out and shard.has_missed_tasks):
        return outcome
    return (CANCELLED if shard.is_cancelled else _HAS_NEW_TASKS)._replace(native_id=outcome.native_id)


def _of_plain_runner(shard: ShardState) -> Outcome:
    if shard.result:
        return _as_outcome(shard.result)
    if shard.is_damaged:
        return DAMAGED
    if shard.runner is Liveness.ALIVE or shard.has_heartbeat:
        return _as_outcome(shard.summary) if shard.summary else STARTING
    if shard.runner is Liveness.OTHER_HOST:
        return Outcome("unknown", f"it was started on {shard.host}, which has gone quiet")
    never_started = Outcome("lost", "the command that submitted it ended before a runner started")
    return of_ended(shard, Ending(never_started, output=shard.log_tail), is_run=True)


def _as_outcome(summary: Summary) -> Outcome:
    return Outcome(summary.state, summary.reason, summary.cause, summary.exit_code)


def _is_cancelled(shard: ShardState) -> bool:
    """Tell whether a shard counts as cancelled. It does not if its runner had died after every task succeeded."""
    has_died = shard.has_started and not shard.result
    return shard.is_cancelled and not (has_died and shard.tasks.done == shard.tasks.total)


def _seconds(summaries: list[Summary], is_running: bool) -> float | None:
    """Return how long the job has run, or None if it has not begun."""
    began = [summary.began for summary in summaries if summary.began]
    if not began:
        return None
    until = time.time() if is_running else max(summary.updated for summary in summaries)
    return round(max(0.0, until - min(began)), 3)
