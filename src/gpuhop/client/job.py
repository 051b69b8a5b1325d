"""The life of a submitted job: follow, cancel, resume, remove."""

import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence

from .. import backends
from ..backends.base import Backend
from ..formats import files, paths
from ..formats.errors import GpuhopError
from ..formats.files import Json
from ..formats.request import Job, Settings, Submission, parse_submission
from ..formats.tasks import TaskList
from ..host import code, store
from ..model.options import OPTIONS, Options, to_settings
from ..model.status import Record, Status
from . import records
from .folder import JobFolder
from .progress import Progress

_QUICKEST_POLL_SECONDS = 0.02
_SLOWEST_POLL_SECONDS = 0.2


def read_secrets(settings: Settings) -> dict[str, str]:
    if unset := [name for name in settings.secrets if not os.environ.get(name)]:
        raise GpuhopError(f"--secret {unset[0]}: that variable is not set. Export it first")
    return {name: os.environ[name] for name in settings.secrets}


def statuses(wanted: Sequence[Record]) -> list[Status]:
    """In the order given, with one query for each target."""
    by_target: dict[str, list[Record]] = {}
    for record in wanted:
        by_target.setdefault(repr(record.target), []).append(record)
    found = {s.record.id: s for group in by_target.values() for s in backends.connect(group[0].target).status(group)}
    return [found[record.id] for record in wanted]


class JobHandle:
    def __init__(self, record: Record, backend: Backend | None = None) -> None:
        self.record = record
        self.backend = backend or backends.connect(record.target)
        self.folder = JobFolder(self.backend.transport, record.folder)

    @functools.cached_property
    def job(self) -> Job:
        return files.known_fields(Job, self.folder.document(paths.JOB))

    @functools.cached_property
    def tasks(self) -> TaskList:
        return TaskList(self.job.tasks, lambda: self.folder.open(paths.TASKS))

    @functools.cached_property
    def progress(self) -> Progress:
        return Progress(self.folder, self.job)

    def status(self) -> Status:
        """Asked afresh, and checked against the journals."""
        (status,) = self.backend.status([self.record])
        return self.progress.catch_up(status) if status.starts else status

    def watch(self, on_event: Callable[[Json], None]) -> Iterator[Status]:
        """Yields the status several times a second. The last one has ended."""
        began = time.monotonic()
        while True:
            (status,) = self.backend.status([self.record])
            if status.state == "unknown" and not status.submission:
                raise GpuhopError(f"cannot follow job {self.record.id}: {status.reason}")
            status = self.progress.catch_up(status, on_event) if status.starts else status
            yield status
            if status.has_ended:
                return
            time.sleep(min(max((time.monotonic() - began) / 300, _QUICKEST_POLL_SECONDS), _SLOWEST_POLL_SECONDS))

    def settings(self, status: Status) -> Settings:
        return parse_submission(self.folder.document(paths.submission(status.submission))).settings

    def check_task(self, task: int) -> None:
        if not 0 <= task < self.record.total:
            raise GpuhopError(f"job {self.record.id} has no task {task}. Its tasks are 0 to {self.record.total - 1}")

    def cancel(self) -> Status:
        status = self.status()
        if status.submission and (not status.has_ended or status.state == "lost"):
            self.backend.cancel(status, self.settings(status).grace)
            for status in self.watch(lambda event: None):
                if status.state == "unknown":
                    break
        return status

    def resume(self, flags: Options, only: Sequence[int], force: bool, warn: Callable[[str], None]) -> bool:
        """False if there is nothing left to run."""
        job_id = self.record.id
        for task in only:
            self.check_task(task)
        if misfits := [name for name in flags if self.record.kind not in OPTIONS[name].commands]:
            raise GpuhopError(f"--{misfits[0]} is an option of sweeps, and job {job_id} is a single run")
        status = self.status()
        if status.state == "unknown" and not force:
            raise GpuhopError(
                f"job {job_id} may still be running: {status.reason}. If you are sure that it is not, add --force"
            )
        if status.state in ("queued", "running") and not (force and status.is_elsewhere):
            raise GpuhopError(f"job {job_id} is already {status.state}. Try `gpuhop wait {job_id}`, or cancel it first")
        if status.state == "succeeded" and not only:
            return False
        if not status.submission:
            raise GpuhopError(f"job {job_id} cannot be resumed: {status.reason}. Submit it again")
        settings = to_settings(flags, self.settings(status))
        secrets = read_secrets(settings)
        plan = self.backend.plan(
            self.record, self.job, Submission(status.submission + 1, settings, sorted(set(only)) or None)
        )
        for advice in plan.advice:
            warn(advice)
        self.backend.submit(self.record, plan, secrets, force)
        return True

    def has_outputs(self) -> bool:
        return self.backend.transport.call(code.has_outputs, self.record.folder)

    def remove(self, status: Status) -> None:
        if status.state == "lost" and status.starts:
            self.backend.cancel(status, self.settings(status).grace)
        self.delete()

    def delete(self) -> None:
        self.backend.transport.call(store.remove_job, self.record.folder, self.record.id)
        records.remove(self.record)

    def prune_code(self) -> None:
        self.backend.transport.call(code.prune, self.record.folder)
