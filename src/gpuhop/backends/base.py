"""What every backend does."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

from ..formats.request import Job, Submission
from ..model.status import Record, Status
from ..model.target import Target
from ..transport import Transport


class Plan(NamedTuple):
    """`--dry-run` prints this, and `submit` carries it out."""

    submission: Submission
    description: str
    advice: list[str]
    scripts: Sequence[tuple[int, str]] = ()  # By shard, where a scheduler takes one.
    container: str | None = None


class Backend(Protocol):
    transport: Transport
    capabilities: ClassVar[frozenset[str]]  # What an option may need; see `model/options.py`.

    def __init__(self, target: Target, transport: Transport) -> None: ...

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        """Refuses what the target cannot do. Starts and writes nothing."""

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> str | None:
        """Returns a doubt, if it is unknown whether the job was taken. Safe to repeat with the same token.

        `force` vouches that a former start which cannot be asked is dead.
        """

    def status(self, records: Sequence[Record], patiently: bool = False) -> list[Status]:
        """Of many jobs, in one call. `patiently` is for polling, and may reuse a scheduler's last answer."""

    def cancel(self, status: Status, grace: float) -> None:
        """Safe to repeat. Also ends what a lost job left running."""


def sharing_advice(tasks_per_gpu: int, mps: bool) -> list[str]:
    if tasks_per_gpu == 1 or mps:
        return []
    return [
        f"{tasks_per_gpu} processes share each GPU without MPS, so their kernels take turns: the GPU does no more "
        "at once than for one, and switching costs time. --mps lets them overlap"
    ]
