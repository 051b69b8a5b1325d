"""A `JobHandle` watches, follows, finishes, cancels and deletes a submitted job."""

import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from .. import backends
from ..config.paths import job_ssh_folder
from ..model.log import log
from ..model.status import Record, Status, unknown
from ..remote.checks.findings import Finding
from ..remote.jobdir import paths, submissions
from ..remote.jobdir.spec import Job, Settings, parse_submission
from ..remote.jobdir.tasks import TaskList
from ..remote.system import files
from ..remote.system.backoff import Backoff
from ..remote.system.causes import Cause
from ..remote.system.errors import GpuhopError, explain_any
from ..remote.system.files import Json
from ..transport import LoginFailed, Unreachable
from . import launch, notify, query, records, stages
from .observer import Observer
from .plan import PlannedStage, Warn, plan_stages
from .progress import Progress

# The shortest and the longest pause between polls.
_LOCAL_POLL_SECONDS = (0.02, 0.2)
_REMOTE_POLL_SECONDS = (0.1, 1.0)
_NFS_CACHE_SECONDS = 75.0
_LONGEST_RECONNECT_SECONDS = 60.0


class Finished(NamedTuple):
    """This is how a job ended, and whether its kept files have arrived."""

    status: Status
    has_files: bool

    @property
    def exit_code(self) -> int:
        """The command exits with this, and Python's `check=True` raises unless it is 0."""
        return self.status.command_exit_code or (0 if self.has_files else 1)


class JobHandle:
    """A handle is the client's interface to one submitted job."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.backend = backends.connect(record.target)
        self.store = self.backend.store(record)
        self._settings: dict[int, Settings] = {}  # By submission.
        self.last_status: Status | None = None

    @functools.cached_property
    def job(self) -> Job:
        return files.known_fields(Job, self.store.document(paths.JOB))

    @functools.cached_property
    def manifest(self) -> Json:
        """This lists the files of the job's snapshot, as it was when the handle first read it."""
        return self.store.document(paths.MANIFEST)

    @property
    def tasks(self) -> TaskList:
        """These are the job's tasks, as of the latest status."""
        return self.progress.tasks

    @functools.cached_property
    def progress(self) -> Progress:
        return Progress(self.store, self.job)

    @functools.cached_property
    def stages(self) -> dict[str, "JobHandle"]:
        return {name: JobHandle(stages.record_of(self.record, name)) for name in self.record.stages}

    def status(self, on_event: Callable[[Json], None] = lambda event: None, is_polling: bool = False) -> Status:
        """Return the job's current status, checked against its journals. `on_event` gets their new events."""
        if "job" not in self.__dict__:
            self.store.preload(paths.JOB)
        (status,) = query.reconcile([self.record], is_polling)
        if status.starts or status.changes:
            if status.submission not in self._settings:
                self.store.preload(paths.submission(status.submission))
            status = self.progress.catch_up(status, on_event)
        self.record = records.remember(status._replace(record=self.record))
        self.last_status = status
        return status

    def status_or_unknown(self, on_event: Callable[[Json], None] = lambda event: None) -> Status:
        """Return the status. If the target cannot be reached, return the last known ending, or "unknown"."""
        try:
            return self.status(on_event)
        except Unreachable as error:
            return query.unreachable(self.record, error)

    def watch(self, observer: Observer | None = None, has_answered: bool = False) -> Iterator[Status]:
        """Yield the status several times a second, also through a lost connection. The last one has ended.

        A target that cannot be reached at first is an error, unless it `has_answered` the caller before.
        """
        observer = observer or Observer()
        quickest, slowest = _LOCAL_POLL_SECONDS if self.backend.kind.is_local else _REMOTE_POLL_SECONDS
        began, lost_since = time.monotonic(), None
        reconnect = Backoff(1.0, _LONGEST_RECONNECT_SECONDS, factor=2)
        while True:
            try:
                status = self.status(observer.on_event, is_polling=True)
                if status.is_unreadable:
                    raise GpuhopError(f"cannot follow job {self.record.id}: {status.reason}")
                if status.state == "lost":
                    lost_since = lost_since or time.monotonic()
                    if time.monotonic() - lost_since < self._seconds_to_wait_for_result(status, has_answered):
                        status = status._replace(state="running", reason=None, cause=None)
                else:
                    lost_since = None
                if notify.is_under_way(status):
                    status = status._replace(state="running", reason=None, cause=None)
                observer.update(status)
            except Unreachable as error:
                if not has_answered or isinstance(error, LoginFailed):
                    advice = f"The job is not affected. To follow it: gpuhop wait {self.record.id}"
                    raise GpuhopError(f"{error}\n{advice}") from None
                yield unknown(self.record, f"{str(error).splitlines()[0]}. Reconnecting")._replace(is_unreadable=True)
                reconnect.sleep()
                continue
            has_answered = True
            reconnect.reset()
            notify.announce_if_due(status)
            yield status
            if status.has_ended:
                return
            if status.needs_submit:
                began = time.monotonic()
            time.sleep(min(max((time.monotonic() - began) / 300, quickest), slowest))

    def follow(self, observer: Observer | None = None, has_answered: bool = False) -> Iterator[Status]:
        """Watch the job, and submit its next stage or its requeue where only a client can."""
        observer = observer or Observer()
        for status in self.watch(observer, has_answered):
            if status.needs_submit:
                observer.around_submit(self.advance)
            yield status

    def wait(self) -> Status:
        """Watch the job until it has ended, and return its last status."""
        *_, status = self.watch()
        return status

    def finish(self, status: Status) -> Finished:
        """Download the kept files of a job that has ended. A failure to do so is logged."""
        if not status.starts or status.stage:
            return Finished(status, has_files=True)
        from . import fetch

        try:
            fetched = fetch.fetch(self.store, self.record, None, None, is_automatic=True)
        except (GpuhopError, OSError) as error:
            advice = f"To try again: gpuhop fetch {self.record.id}"
            log.warning(f"the job's files were not all downloaded: {explain_any(error)}\n{advice}")
            return Finished(status, has_files=False)
        fetch.log_result(fetched)
        if self.job.script and not self.store.is_mirror:
            fetch.log_files_left(self.store, self.record)
        return Finished(status, has_files=not fetched.missed)

    def settings(self, status: Status) -> Settings:
        """Return the settings of the submission that `status` describes."""
        number = status.submission
        if number not in self._settings or not number:  # Submission 0 can be written again.
            self._settings[number] = parse_submission(self.store.document(paths.submission(number))).settings
        return self._settings[number]

    def findings(self, status: Status) -> list[Finding]:
        """Return the preflight findings of the newest start of each shard. `status` must be the handle's latest."""
        starts = map(self.progress.of_start, paths.newest_starts(status.starts))
        return list(dict.fromkeys(files.known_fields(Finding, event) for each in starts for event in each.findings))

    def check_task(self, task: int) -> None:
        """Refuse a task number that the job does not have."""
        if task >= self.record.total:  # Another client may have added it.
            self.status_or_unknown()
        if not 0 <= task < self.record.total:
            raise GpuhopError(f"job {self.record.id} has no task {task}. Its tasks are 0 to {self.record.total - 1}")

    def request_cancel(self) -> None:
        """Have the backend cancel the job and its stages, once."""
        (own,) = self.backend.reconcile([self.record])
        if not own.submission and own.shards:
            self.store.call(submissions.mark_cancelled, 0)
            (own,) = self.backend.reconcile([self.record])  # Another command may have submitted it meanwhile.
        if own.submission and (not own.has_ended or own.state == "lost"):
            self.backend.cancel(own, self.settings(own).grace)
        for stage in reversed(self.stages.values()):
            stage.request_cancel()

    def cancel(self) -> Status:
        """Stop the job, and wait until it has ended or cannot be asked."""
        stopped_as = _identity(self.status_or_unknown())
        self.request_cancel()
        for status in self.watch():
            if status.has_ended or status.state == "unknown":
                break
            if _identity(status) != stopped_as:  # It was still on its way to the scheduler.
                stopped_as = _identity(status)
                self.request_cancel()
        return status

    def remove(self, status: Status) -> None:
        """Delete a job that has ended, unless it has been resumed since `status` was taken."""
        newest = {each.record.id: each.submission for each in [*status.stages, status] if each.shards}
        for each in [*self.stages.values(), self]:
            each.store.call(submissions.check_is_newest, newest.get(each.record.id))
        if status.state == "lost" and status.starts:
            self.request_cancel()
        self.delete_files(newest)

    def delete_files(self, newest: Mapping[str, int] = {}) -> None:
        """Delete the folders of the job and its stages, its record and its SSH keys.

        `newest` maps ids to submissions. A folder that has had a later submission is refused.
        """
        for each in [*self.stages.values(), self]:
            each.store.remove(each.record.id, newest.get(each.record.id))
        records.remove(self.record)
        if os.path.isdir(keys := job_ssh_folder(self.record.id)):
            import shutil

            shutil.rmtree(keys)

    def prune_code(self) -> None:
        """Delete the snapshot files on the target that no job needs any more."""
        from ..remote.jobdir import snapshots

        self.store.call(snapshots.prune)

    def advance(self) -> None:
        """Submit what waits for a client: the next stage, or a requeue."""
        status = self.status()  # Ask again: it may just have been cancelled.
        try:
            if status.needs_submit:
                if status.submission:
                    reason = (status.reason or "it has new tasks").partition(";")[0]
                    log.info(f"job {self.record.id} is being requeued: {reason}")
                launch.launch(self.plan_next(status, lambda warning: None), force=False)
        except launch.SubmissionUnconfirmed:
            raise
        except GpuhopError as error:
            if self.status().needs_submit:  # Otherwise another command was quicker.
                raise GpuhopError(f"{error}\nTo go on from here: gpuhop resume {self.record.id}") from None

    def plan_next(self, status: Status, warn: Warn) -> list[PlannedStage]:
        """Plan the next stage, or the shards to requeue, under the limit that the user has agreed to."""
        former = parse_submission(self.store.document(paths.submission(status.submission)))
        is_requeue = status.submission > 0
        submission = former._replace(
            number=status.submission + 1,
            shards=list(status.needs_submit) if self.job.shards > 1 else None,
            requeues=former.requeues + 1 if is_requeue else former.requeues,
            only=former.only if is_requeue else None,
            dependencies=() if is_requeue else former.dependencies,
        )
        return plan_stages(self.record, self.job, submission, status, warn)

    def _seconds_to_wait_for_result(self, lost: Status, was_polled_before: bool) -> float:
        """Return how long a job that seems lost still counts as running.

        On shared storage, a node's last writes can take a while to show.
        """
        if lost.cause is Cause.RESULT_NOT_VISIBLE:
            return _NFS_CACHE_SECONDS
        return self.backend.late_file_seconds if was_polled_before else 0.0


def _identity(status: Status) -> object:
    """Return something that changes whenever the job, or one of its stages, reaches a scheduler."""
    return [(each.submission, each.native_id) for each in [status, *status.stages]]
