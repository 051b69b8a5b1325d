"""These records say how a start of a shard is going, and how it ended."""

from typing import NamedTuple, Optional, Sequence, Tuple

from ..system.causes import Cause, cause_of_old_reason, parse_cause
from ..system.files import Json, known_fields
from .journal import Counts


class Result(NamedTuple):
    """A result is the runner's own account of how a start ended."""

    state: str
    reason: Optional[str]
    exit_code: Optional[int]
    cause: Optional[Cause] = None
    requeue: bool = False
    failed_node: int = 0  # The node whose setup log tells why.


class Summary(NamedTuple):
    """A summary is the content of a start's `summary.json`. Times are seconds since the epoch."""

    submission: int
    tasks: Counts
    updated: float
    pid: Optional[int] = None
    state: str = "queued"
    reason: Optional[str] = "starting"
    cause: Optional[Cause] = Cause.STARTING
    exit_code: Optional[int] = None
    began: Optional[float] = None
    ended: Optional[float] = None
    requeue: bool = False
    failed_node: int = 0
    journal_bytes: Optional[int] = None  # The journal's size when the start ended.
    changes: int = 0  # How many of the job's changes `tasks` takes into account.

    def to_json(self) -> Json:
        return dict(self._asdict(), tasks=self.tasks._asdict())


def parse_summary(document: Json) -> Summary:
    """Read a summary that any release has written."""
    cause = parse_cause(document["cause"]) if "cause" in document else cause_of_old_reason(document["reason"])
    return known_fields(Summary, dict(document, cause=cause, tasks=known_fields(Counts, document["tasks"])))


class Outcome(NamedTuple):
    """An outcome is the state of one shard, as the job folder and the target's scheduler or service give it."""

    state: str
    reason: Optional[str]
    cause: Optional[Cause] = None
    exit_code: Optional[int] = None
    native_id: Optional[str] = None
    needs_submit: bool = False  # Whether only a client can submit it next.


STARTING = Outcome("queued", "starting", Cause.STARTING)
RUNNING = Outcome("running", None)
CANCELLED = Outcome("cancelled", "cancelled by the user", Cause.CANCELLED_BY_USER)
ALL_CANCELLED = Outcome("cancelled", "all its tasks were cancelled", Cause.CANCELLED_BY_USER)

# Where shards differ, the first of these is the job's state.
_PRECEDENCE = (
    "running",
    "queued",
    "unknown",
    "cancelled",
    "lost",
    "oom",
    "timeout",
    "preempted",
    "failed",
    "succeeded",
)


def of_whole_job(counts: Sequence[Counts], outcomes: Sequence[Outcome]) -> Tuple[Counts, Outcome]:
    """Return a job's counts and its outcome, given those of each of its shards."""
    tasks = Counts(*map(sum, zip(*counts)))
    outcome = min(outcomes, key=lambda each: _PRECEDENCE.index(each.state))
    if outcome.state == "succeeded" and tasks.cancelled == tasks.total:
        outcome = ALL_CANCELLED
    elif outcome.state == "failed" and outcome.exit_code and len(outcomes) > 1:
        outcome = outcome._replace(reason=tasks.shortfall(), cause=None)
    return tasks, outcome
