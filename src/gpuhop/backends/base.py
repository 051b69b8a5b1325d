"""This module defines `Backend`, the interface of every kind of target, and the types that it returns."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..model.status import Record, Status
from ..model.target import DEFAULT_ROOT, Target
from ..remote.jobdir import file_access
from ..remote.jobdir.spec import Job, Settings, Submission
from ..remote.system.errors import GpuhopError
from ..transport import Transport
from . import kinds, load_config, open_transports
from .store import JobStore

if TYPE_CHECKING:
    from ..remote.gpus.capacity import Capacity


class Plan(NamedTuple):
    """A `Plan` says how a job would be submitted. `--dry-run` prints it, and `submit` carries it out."""

    submission: Submission
    description: str
    advice: list[str]
    scripts: Sequence[tuple[int, str]] = ()  # By shard, where a scheduler takes one.
    container: str | None = None
    rate: float = 0.0  # Dollars an hour, for each shard.
    cost_lines: Sequence[tuple[str, str]] = ()  # What to know before paying, under headings.
    placement: Any = None  # Data that the backend's `plan` passes to its `submit`.

    def with_settings(self, **changes: Any) -> "Plan":
        settings = self.submission.settings._replace(**changes)
        return self._replace(submission=self.submission._replace(settings=settings))


class HealthCheck(NamedTuple):
    """A `HealthCheck` is one step of `target check`."""

    name: str
    run: Callable[[], str]
    fix: str | None = None
    is_required: bool = False  # The later ones depend on it.


class CheckFailed(GpuhopError):
    """A health check has failed, and may know a better remedy than its usual one."""

    def __init__(self, message: str, fix: str | None) -> None:
        super().__init__(message)
        self.fix = fix


class Access(NamedTuple):
    """An `Access` opens a transport to a target's files, without a job."""

    connect: Callable[[], contextlib.AbstractContextManager[Transport]]
    cost_lines: Sequence[tuple[str, str]] = ()  # What opening it costs, under headings.

    @classmethod
    def through(cls, transport: Transport) -> "Access":
        """Return an access that uses an existing transport, at no cost."""
        return cls(lambda: contextlib.nullcontext(transport))


class Platform(NamedTuple):
    """A platform says who runs an image on a target, and on which processors."""

    uid: int
    gid: int
    architectures: Sequence[str]  # As Docker or `uname -m` spells them. Empty where they cannot be learnt.


class Limits(NamedTuple):
    """These are the most that one job may ask for. None is unknown, or no limit."""

    cpus: int | None = None  # On a node.
    seconds: float | None = None


class Backend:
    """A backend runs jobs on one target. A subclass must define the first five methods."""

    late_file_seconds: ClassVar[float] = 0.0  # How long a job's last writes may take to show.
    disk_full_advice: ClassVar[str] = ""  # What else a full disk can mean here.

    def __init__(self, target: Target, transport: Transport | None = None) -> None:
        self.target = target
        self.kind = kinds.of(target)
        self.transport = transport or transport_to(target)

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        """Return how the job would be submitted, or refuse what the target cannot do. Start and write nothing."""
        raise NotImplementedError

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> None:
        """Carry out the plan. Raise Unconfirmed if it is unknown whether the job was accepted.

        It is safe to repeat with the same token. `force` confirms that an earlier start that cannot be checked is dead.
        """
        raise NotImplementedError

    def status(self, records: Sequence[Record], is_polling: bool = False) -> list[Status]:
        """Return the status of many jobs, and start and stop nothing. It may tidy the folder of an ended job.

        With `is_polling`, a scheduler's last answer may be used again.
        """
        raise NotImplementedError

    def cancel(self, status: Status, grace: float) -> None:
        """Stop a job, and whatever a lost one left running. It is safe to repeat."""
        raise NotImplementedError

    def capacity(self) -> "Capacity":
        """Return the target's GPUs, queue or prices, for `gpus`."""
        raise NotImplementedError

    def reconcile(self, records: Sequence[Record], is_polling: bool = False) -> list[Status]:
        """Do the work on these jobs that only a client can do, and return their status.

        That work is to collect files, clean up and end leftover machines. It may spend money.
        """
        return self.status(records, is_polling)

    def store(self, record: Record) -> JobStore:
        """Return the store that holds a job's files."""
        return JobStore(self.transport, record.folder)

    def health_checks(self) -> list[HealthCheck]:
        """Return the steps of `target check` that are specific to this backend."""
        return []

    def default_settings(self) -> Settings:
        """Return the settings that the config gives a job on this target."""
        from ..model.options import to_settings

        _, options = load_config().resolve("run", None, {"on": self.target.name})
        return to_settings(options, Settings())

    def largest_job(self, settings: Settings) -> Limits:
        """Return the limits for a job with these settings."""
        return Limits()

    def platform(self) -> Platform:
        """Return what `image build` must build for."""
        from ..remote.containers import built_images

        uid, gid, machine = self.transport.call(built_images.identity)
        return Platform(uid, gid, [machine])

    def can_adopt(self, job: Job) -> bool:
        """Tell whether a job that was found under the root belongs to this kind of target."""
        return job.target_kind == self.target.kind

    def warm_up(self) -> None:
        """Begin to connect, and to ask what a new job's plan needs, while the client has other work to do."""
        self.transport.warm_up()

    def pinned(self) -> Target:
        """Return the target with the values that come from the environment filled in.

        A job's record keeps that target, so a later change of the environment does not lose the job.
        """
        return self.target

    def storage_root(self) -> str:
        """Return the root as a job sees it."""
        return self.transport.root()

    def has_lasting_storage(self) -> bool:
        """Tell whether what a job leaves under the root is there for the next."""
        return True

    def locate(self, typed: list[str], base: str | None) -> list[tuple[str, bool]]:
        """Return each path made absolute, and whether it may exist."""
        return self.transport.call(file_access.locate, typed, base)

    def access(self, path: str, is_written: bool) -> Access:
        """Return access to a path for `cp`, or refuse a path that is not persistent. Start and rent nothing."""
        return Access.through(self.transport)

    def end_leftovers(self, names: Sequence[str]) -> None:
        """End the machines that were rented under these names and should no longer run."""


def transport_to(target: Target) -> Transport:
    """Return an SSH transport if the target has a `host`, and otherwise a local one."""
    settings = target.settings
    root = settings.get("root", DEFAULT_ROOT)
    if "host" in settings:
        from ..transport.rpc import ShellTransport
        from ..transport.ssh import Connection

        # A target shares its session with its pinned form and its login node.
        host, ssh_args, python = settings["host"], settings.get("ssh_args", []), settings.get("python")
        key = repr([target.name, host, ssh_args, root, python])
        if key not in open_transports:
            open_transports[key] = ShellTransport(Connection(host, ssh_args), root, python)
        return open_transports[key]
    from ..transport.local import LocalTransport

    return LocalTransport(root, settings.get("python"))


def sharing_advice(tasks_per_gpu: int, mps: bool) -> list[str]:
    """Return a warning if several processes would share a GPU without MPS, and otherwise an empty list."""
    if tasks_per_gpu == 1 or mps:
        return []
    return [
        f"{tasks_per_gpu} processes share each GPU without MPS, so their kernels take turns: the GPU does no more "
        "at once than for one, and switching costs time. --mps lets them overlap"
    ]
