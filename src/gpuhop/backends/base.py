"""What every backend does."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ..model.status import Record, Status
from ..model.target import DEFAULT_ROOT, Target
from ..remote.gpus.capacity import Capacity
from ..remote.jobdir import file_access
from ..remote.jobdir.spec import Job, Submission
from ..transport import Transport
from . import kinds
from .store import JobStore


class Plan(NamedTuple):
    """`--dry-run` prints this, and `submit` carries it out."""

    submission: Submission
    description: str
    advice: list[str]
    scripts: Sequence[tuple[int, str]] = ()  # By shard, where a scheduler takes one.
    container: str | None = None
    rate: float = 0.0  # Dollars an hour, for each shard.
    terms: Sequence[tuple[str, str]] = ()  # What to know before paying, under headings.
    placement: Any = None  # The backend's own.

    def with_settings(self, **changes: Any) -> "Plan":
        settings = self.submission.settings._replace(**changes)
        return self._replace(submission=self.submission._replace(settings=settings))


class HealthCheck(NamedTuple):
    """A step of `target check`."""

    name: str
    run: Callable[[], str]
    fix: str | None = None
    is_vital: bool = False  # The later ones depend on it.


class Access(NamedTuple):
    """The way to a target's files, with no job."""

    enter: Callable[[], contextlib.AbstractContextManager[Transport]]
    terms: Sequence[tuple[str, str]] = ()  # What entering costs, under headings.

    @classmethod
    def through(cls, transport: Transport) -> "Access":
        return cls(lambda: contextlib.nullcontext(transport))


class Platform(NamedTuple):
    """A platform says who runs an image on a target, and on which processors."""

    uid: int
    gid: int
    architectures: Sequence[str]  # As Docker or `uname -m` spells them. Empty where they cannot be learnt.


class Backend:
    """A backend runs jobs on one target. A subclass must define the first five methods."""

    late_file_seconds: ClassVar[float] = 0.0  # How long a job's last writes may take to show.

    def __init__(self, target: Target, transport: Transport | None = None) -> None:
        self.target = target
        self.kind = kinds.of(target)
        self.transport = transport or transport_to(target)

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        """Return how the job would be submitted, or refuse what the target cannot do. Start and write nothing."""
        raise NotImplementedError

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> None:
        """Carry out the plan. Raise Unconfirmed if it is unknown whether the job was taken.

        It is safe to repeat with the same token. `force` confirms that a former start which cannot be asked is dead.
        """
        raise NotImplementedError

    def status(self, records: Sequence[Record], is_polling: bool = False) -> list[Status]:
        """Return the status of many jobs, and start and stop nothing.

        With `is_polling`, a scheduler's last answer may be used again.
        """
        raise NotImplementedError

    def cancel(self, status: Status, grace: float) -> None:
        """Stop a job, and whatever a lost one left running. It is safe to repeat."""
        raise NotImplementedError

    def capacity(self) -> Capacity:
        """Return the target's GPUs, queue or prices, for `gpus`."""
        raise NotImplementedError

    def reconcile(self, records: Sequence[Record], is_polling: bool = False) -> list[Status]:
        """Do for these jobs what only a client can, and return their status.

        That is to collect files, clean up and end what is left over. It may spend money.
        """
        return self.status(records, is_polling)

    def store(self, record: Record) -> JobStore:
        """Return the way to a job's files."""
        return JobStore(self.transport, record.folder)

    def health_checks(self) -> list[HealthCheck]:
        """Return the steps of `target check` that are this backend's own."""
        return []

    def platform(self) -> Platform:
        """Return what `image build` must build for."""
        from ..remote.containers import built_images

        uid, gid, machine = self.transport.call(built_images.identity)
        return Platform(uid, gid, [machine])

    def can_adopt(self, job: Job) -> bool:
        """Tell whether a job that was found under the root is one of this kind of target."""
        return job.target_kind == self.target.kind

    def pinned(self) -> Target:
        """Return the target with what the environment decides spelled out, so that a later change loses no job."""
        return self.target

    def storage_root(self) -> str:
        """Return the root as a job sees it."""
        return self.transport.root()

    def locate(self, typed: list[str], base: str | None) -> list[tuple[str, bool]]:
        """Return each path made absolute, and whether it may exist."""
        return self.transport.call(file_access.locate, typed, base)

    def access(self, path: str, is_written: bool) -> Access:
        """Return the way to a path for `cp`, or refuse one that would not last. Start and rent nothing."""
        return Access.through(self.transport)

    def end_leftovers(self, names: Sequence[str]) -> None:
        """Of the machines that were rented under these names, end those that should no longer run."""


def transport_to(target: Target) -> Transport:
    settings = target.settings
    root = settings.get("root", DEFAULT_ROOT)
    if "host" in settings:
        from ..transport.rpc import ShellTransport
        from ..transport.ssh import Connection

        return ShellTransport(Connection(settings["host"], settings.get("ssh_args", [])), root, settings.get("python"))
    from ..transport.local import LocalTransport

    return LocalTransport(root, settings.get("python"))


def sharing_advice(tasks_per_gpu: int, mps: bool) -> list[str]:
    if tasks_per_gpu == 1 or mps:
        return []
    return [
        f"{tasks_per_gpu} processes share each GPU without MPS, so their kernels take turns: the GPU does no more "
        "at once than for one, and switching costs time. --mps lets them overlap"
    ]
