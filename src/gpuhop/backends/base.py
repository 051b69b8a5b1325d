"""What every backend does."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from ..formats.request import Job, Submission
from ..model.status import Record, Status
from ..transport import Transport


class Plan(NamedTuple):
    """`--dry-run` prints this, and `submit` carries it out."""

    submission: Submission
    description: str
    advice: list[str]


class Backend(Protocol):
    transport: Transport

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        """Refuses what the target cannot do. Starts and writes nothing."""

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool) -> None:
        """`force` vouches that a former start which cannot be asked is dead."""

    def status(self, records: Sequence[Record]) -> list[Status]:
        """Of many jobs, in one call."""

    def cancel(self, status: Status, grace: float) -> None:
        """Safe to repeat. Also ends what a lost job left running."""
