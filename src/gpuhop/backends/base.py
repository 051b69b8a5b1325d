"""What every backend does."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ..model.capabilities import Can
from ..model.status import Record, Status
from ..model.target import DEFAULT_ROOT, Target
from ..remote.host import file_access
from ..remote.jobdir.spec import Job, Submission
from ..transport import Transport

_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0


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
    prove: Callable[[], str]
    fix: str | None = None
    is_vital: bool = False  # The later ones depend on it.


class Access(NamedTuple):
    """The way to a target's files, with no job."""

    enter: Callable[[], contextlib.AbstractContextManager[Transport]]
    terms: Sequence[tuple[str, str]] = ()  # What entering costs, under headings.

    @classmethod
    def through(cls, transport: Transport) -> "Access":
        return cls(lambda: contextlib.nullcontext(transport))


class Backend:
    capabilities: ClassVar[frozenset[Can]]
    tested_on: ClassVar[str]
    runs_pods: ClassVar[bool] = False  # The service runs the image, and paths are as a pod sees them.
    is_mirrored: ClassVar[bool] = False  # `transport` reaches only the client's copy of a job folder.
    late_file_seconds: ClassVar[float] = 0.0  # How long a job's last writes may take to show.

    def __init__(self, target: Target) -> None:
        self.target = target
        self.transport = reach(target)

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        """Refuses what the target cannot do. Starts and writes nothing."""
        raise NotImplementedError

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> str | None:
        """Returns a doubt, if it is unknown whether the job was taken. Safe to repeat with the same token.

        `force` vouches that a former start which cannot be asked is dead.
        """
        raise NotImplementedError

    def status(self, records: Sequence[Record], patiently: bool = False) -> list[Status]:
        """Of many jobs, in one call. `patiently` is for polling, and may reuse a scheduler's last answer."""
        raise NotImplementedError

    def cancel(self, status: Status, grace: float) -> None:
        """Safe to repeat. Also ends what a lost job left running."""
        raise NotImplementedError

    def health_checks(self) -> list[HealthCheck]:
        """The steps of `target check` that are this backend's own."""
        return []

    def pinned(self) -> Target:
        """The target with what the environment decides spelled out, so that a later change loses no job."""
        return self.target

    def storage_root(self) -> str:
        """The root as the job sees it."""
        return self.transport.root()

    def locate(self, typed: list[str], base: str | None) -> list[tuple[str, bool]]:
        """Each path made absolute, and whether it may exist."""
        return self.transport.call(file_access.locate, typed, base)

    def access(self, path: str, is_written: bool) -> Access:
        """Refuses a path that cannot be reached, or would not last. Starts and rents nothing."""
        return Access.through(self.transport)

    def gather(self, record: Record, globs: list[str] | None) -> list[str]:
        """Put a job's files where `transport` can read them. Returns those that could not be had."""
        return []

    def enter(self, record: Record) -> tuple[Transport, str] | None:
        """The way to the real folder of a running job, if there is one."""
        return self.transport, record.folder

    def has_unfetched(self, record: Record) -> bool:
        from ..remote.jobdir import outputs

        return self.transport.call(outputs.has_unfetched, record.folder)

    def is_private(self, record: Record) -> bool:
        """Tell whether only this user can write to the job's real folder."""
        return self.transport.call(file_access.is_private, record.folder)

    def delete(self, record: Record, newest: int | None = None) -> None:
        """With `newest`, refuse a job that has had a later submission than that."""
        self.transport.call(file_access.remove_job, record.folder, record.id, newest)

    def end_leftovers(self, names: Sequence[str]) -> None:
        """Of the machines that were rented under these names, end those that have no business running."""


class Pacer:
    """When a scheduler may be asked again, by a client that polls."""

    def __init__(self) -> None:
        self._pause = _FIRST_PAUSE_SECONDS
        self._ask_at = 0.0
        self._milestones: object = None

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._ask_at

    def asked(self) -> None:
        self._ask_at = time.monotonic() + self._pause
        self._pause = min(self._pause * 1.5, _LONGEST_PAUSE_SECONDS)

    def hurry(self) -> None:
        self._pause, self._ask_at = _FIRST_PAUSE_SECONDS, 0.0

    def is_news(self, milestones: object) -> bool:
        """After news, such as a runner that starts or ends, the scheduler is asked at once."""
        is_new, self._milestones = milestones != self._milestones, milestones
        if is_new:
            self.hurry()
        return is_new


def reach(target: Target) -> Transport:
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
