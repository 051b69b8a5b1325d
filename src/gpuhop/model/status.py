"""These types hold the client's record of a job, and what is known of its state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..remote.jobdir.journal import Counts
from ..remote.system.causes import Cause
from .target import Target

ACTIVE_STATES = ("queued", "running", "unknown")


class Record(NamedTuple):
    """A `Record` is what the client stores about a job, so that it can find it again."""

    id: str
    name: str
    kind: str
    created: float
    total: int  # As it was last seen.
    folder: str
    target: Target  # As it was at submission, so that a later change of config loses no job.
    origin: str | None = None  # The folder that it was submitted from.
    live_folder: str | None = None  # Where it runs, if that is not a snapshot.
    ending: dict[str, Any] | None = None  # How a job on another machine ended, once that is certain.
    stages: Sequence[str] = ()
    login_stages: Sequence[str] = ()


class Status(NamedTuple):
    """A `Status` is a job's state as it was read at one moment."""

    record: Record
    state: str
    reason: str | None
    counted: Counts  # As the journals count the tasks.
    cause: Cause | None = None
    exit_code: int | None = None
    native_id: str | None = None
    submission: int = 0
    starts: tuple[str, ...] = ()
    shards: tuple[str, ...] = ()  # The state of each. Empty if the job folder could not be read.
    seconds: float | None = None
    updated: float = 0.0
    is_elsewhere: bool = False  # On a host that cannot be asked, so only its heartbeat shows that it is alive.
    is_unreadable: bool = False
    is_final: bool = False
    cost: float | None = None  # In dollars so far, where the target charges.
    rate: float = 0.0  # Dollars an hour, now.
    committed: float = 0.0  # What the machines that run may still spend.
    stage: str | None = None  # The stage that the state is about, until all have passed.
    stages: tuple["Status", ...] = ()
    needs_submit: tuple[int, ...] = ()  # The shards that only a client can submit next.
    must_notify: bool = False  # Whether --notify or --on-end has yet to be carried out.
    changes: int = 0  # How often tasks have been added to it or cancelled.

    @property
    def tasks(self) -> Counts:
        """Return the task counts to show. A run's task counts as failed if it succeeded but its job did not."""
        if (
            self.record.kind == "run"
            and self.counted.succeeded
            and self.has_ended
            and self.state not in ("succeeded", "lost")
        ):
            return self.counted._replace(succeeded=0, failed=1)  # The scheduler has overruled its exit code.
        return self.counted

    @property
    def has_ended(self) -> bool:
        return self.state not in ACTIVE_STATES

    def has_passed(self, stage: str) -> bool:
        return any(each.record.name == stage and each.state == "succeeded" for each in self.stages)

    @property
    def last_active(self) -> float:
        """Return when the job was last updated, or else created."""
        return max(self.updated, self.record.created)

    @property
    def command_exit_code(self) -> int:
        """Return the code that a command which followed the job exits with."""
        if self.state == "succeeded":
            return 0
        return self.exit_code or 1

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.record.id,
            "name": self.record.name,
            "target": self.record.target.name,
            "state": self.state,
            "reason": self.reason,
            "exit_code": self.exit_code,
            "native_id": self.native_id,
            "tasks": self.tasks._asdict(),
            "kind": self.record.kind,
            "created": self.record.created,
            "seconds": self.seconds,
            "folder": self.record.folder,
            "stage": self.stage,
            "cost": None if self.cost is None else round(self.cost, 4),
            "cost_per_hour": None if self.cost is None else round(self.rate, 4),
        }


def unknown(record: Record, reason: str) -> Status:
    """Return the status of a job whose state cannot be read, with every task pending."""
    counts = Counts(record.total, succeeded=0, failed=0, running=0, pending=record.total)
    return Status(record, "unknown", reason, counts)
