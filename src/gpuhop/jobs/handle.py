"""The life of a submitted job: follow, cancel, resume, remove."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from .. import backends
from ..backends.state import NOT_SEEN_YET
from ..backends.store import JobFolder
from ..model import notices
from ..model.options import OPTIONS, Options, check_capabilities, to_settings
from ..model.status import Record, Status, unknown
from ..remote.checks.findings import Finding
from ..remote.jobdir import paths, submissions
from ..remote.jobdir.journal import SUCCEEDED, JournalParser
from ..remote.jobdir.spec import Job, Settings, Submission, parse_submission, unknown_to_runner
from ..remote.jobdir.tasks import TaskList
from ..remote.system import files
from ..remote.system.errors import GpuhopError
from ..remote.system.files import Json
from ..transport import LoginFailed, Unreachable
from . import query, records, stages, submit
from .progress import Progress

_POLL_SECONDS = {True: (0.02, 0.2), False: (0.1, 1.0)}  # At first and at last, for a local job and for others.
_NOT_SETTINGS = {"detach", "yes", "json"}
_NFS_CACHE_SECONDS = 75.0
_LONGEST_RECONNECT_SECONDS = 60.0


class JobHandle:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.backend = backends.connect(record.target)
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

    @functools.cached_property
    def stages(self) -> dict[str, "JobHandle"]:
        return {name: JobHandle(stages.record_of(self.record, name)) for name in self.record.stages}

    def status(self, on_event: Callable[[Json], None] = lambda event: None, patiently: bool = False) -> Status:
        """Asked afresh, and checked against the journals."""
        (status,) = stages.statuses([self.record], patiently)
        if status.starts:
            status = self.progress.catch_up(status, on_event)
        self.record = records.remember(status._replace(record=self.record))
        return status

    def status_or_unknown(self, on_event: Callable[[Json], None] = lambda event: None) -> Status:
        try:
            return self.status(on_event)
        except Unreachable as error:
            return query.unreachable(self.record, error)

    def watch(self, on_event: Callable[[Json], None], on_status: Callable[[Status], None]) -> Iterator[Status]:
        """Yields the status several times a second, also through a lost connection. The last one has ended."""
        quickest, slowest = _POLL_SECONDS[self.record.target.kind == "local"]
        began, lost_since = time.monotonic(), None
        reconnect_in: float | None = None  # None until the target has answered once.
        while True:
            try:
                status = self.status(on_event, patiently=True)
                if status.is_unreadable:
                    raise GpuhopError(f"cannot follow job {self.record.id}: {status.reason}")
                lost_since = (lost_since or time.monotonic()) if status.state == "lost" else None
                if lost_since and time.monotonic() - lost_since < self._patience(
                    status, has_just_ended=bool(reconnect_in)
                ):
                    status = status._replace(state="running", reason=None)
                on_status(status)
                reconnect_in = 1.0
            except Unreachable as error:
                if reconnect_in is None or isinstance(error, LoginFailed):
                    raise GpuhopError(
                        f"{error}\nThe job is not affected. To follow it: gpuhop wait {self.record.id}"
                    ) from None
                status = unknown(self.record, f"{str(error).splitlines()[0]}. Reconnecting")
                yield status._replace(is_unreadable=True)
                time.sleep(reconnect_in)
                reconnect_in = min(reconnect_in * 2, _LONGEST_RECONNECT_SECONDS)
                continue
            yield status
            if status.has_ended:
                return
            began = time.monotonic() if status.needs_submit else began
            time.sleep(min(max((time.monotonic() - began) / 300, quickest), slowest))

    def settings(self, status: Status) -> Settings:
        return parse_submission(self.folder.document(paths.submission(status.submission))).settings

    def findings(self, status: Status) -> list[Finding]:
        """Those of the newest start of each shard."""
        newest = paths.newest_starts(status.starts)
        events = (event for name in newest for event in JournalParser().feed(self.folder.read(paths.journal(name), 0)))
        return list(
            dict.fromkeys(files.known_fields(Finding, event) for event in events if event["event"] == "finding")
        )

    def check_task(self, task: int) -> None:
        if not 0 <= task < self.record.total:
            raise GpuhopError(f"job {self.record.id} has no task {task}. Its tasks are 0 to {self.record.total - 1}")

    def stop(self) -> None:
        (own,) = self.backend.status([self.record])
        if not own.submission and own.shards:
            self.backend.transport.call(submissions.mark_cancelled, self.record.folder, 0)
            (own,) = self.backend.status([self.record])  # Another command may have submitted it meanwhile.
        if own.submission and (not own.has_ended or own.state == "lost"):
            self.backend.cancel(own, self.settings(own).grace)
        for stage in reversed(self.stages.values()):
            stage.stop()

    def cancel(self) -> Status:
        """Stop the job, and wait until it has ended or cannot be asked."""
        stopped_as = _identity(self.status_or_unknown())
        self.stop()
        for status in self.watch(lambda event: None, lambda status: None):
            if status.has_ended or status.state == "unknown":
                break
            if _identity(status) != stopped_as:  # It was still on its way to the scheduler.
                stopped_as = _identity(status)
                self.stop()
        return status

    def plan_resume(
        self, flags: Options, only: Sequence[int], force: bool, warn: submit.Say
    ) -> list[submit.PlannedStage] | None:
        """None if there is nothing left to run."""
        job_id = self.record.id
        for task in only:
            self.check_task(task)
        if misfits := [name for name in flags if self.record.kind not in OPTIONS[name].commands]:
            raise GpuhopError(f"--{misfits[0]} is not an option of `{self.record.kind}`, which started job {job_id}")
        check_capabilities(flags, self.backend.capabilities, self.record.target.name)
        status = self.status()
        if status.needs_submit and not flags.keys() - _NOT_SETTINGS and not only:
            return self._plan_next(status, warn)
        self._check_is_over(status, force)
        if status.state == "succeeded" and not only:
            return None
        if self.record.kind == "run" and not self._has_lost_only_its_result(status):
            only = [0]  # Even if it exited 0, which the scheduler may have overruled.
        shards = None
        if self.job.shards > 1:
            states = self.progress.ledger.states
            left = only or (task for task, state in enumerate(states) if state != SUCCEEDED)
            shards = sorted(
                {task % self.job.shards for task in left}
                | {n for n, state in enumerate(status.shards) if state == "lost" and not only}
            )
        settings = to_settings(flags, self.settings(status))._replace(cost_limit=None)
        if lacking := unknown_to_runner(self.job, settings):
            raise GpuhopError(
                f"job {job_id} keeps the runner of an earlier gpuhop, which lacks --{lacking[0].replace('_', '-')}. "
                f"Leave that out, or start a new job: gpuhop {self.record.kind} --from {job_id}"
            )
        submit.read_secrets(settings)
        if settings.check:
            from .create import preflight

            will_prepare = any(s.record.name == stages.PREPARE and s.state != "succeeded" for s in status.stages)
            preflight.enforce(preflight.of_target(self.backend, self.job, will_prepare), settings, warn)
        submission = Submission(status.submission + 1, settings, sorted(set(only)) or None, shards or None)
        return submit.plan(self.record, self.job, submission, status, warn)

    def resume(self, planned: Sequence[submit.PlannedStage], force: bool, say: submit.Say) -> None:
        submit.pull_image(planned, say)
        self.record = records.remember(unknown(self.record, "resumed"))
        if self.backend.transport.is_local:
            from ..remote.jobdir import outputs

            outputs.unlink_fetched(self.record.folder)
        for stage in (
            stage for stage in planned if stage.plan.submission.number == 1
        ):  # This undoes a cancel of the draft.
            stage.backend.transport.call(
                submissions.rewrite_draft, stage.record.folder, stage.plan.submission.to_json()
            )
        submit.submit(planned, force)

    def has_unfetched_outputs(self) -> bool:
        return self.backend.has_unfetched(self.record)

    def remove(self, status: Status) -> None:
        """Delete a job that has ended, unless it has been resumed since `status` was taken."""
        newest = {each.record.id: each.submission for each in [*status.stages, status] if each.shards}
        for each in [*self.stages.values(), self]:
            each.backend.transport.call(submissions.check_is_newest, each.record.folder, newest.get(each.record.id))
        if status.state == "lost" and status.starts:
            self.stop()
        self.delete(newest)

    def delete(self, newest: Mapping[str, int] = {}) -> None:
        for each in [*self.stages.values(), self]:
            each.backend.delete(each.record, newest.get(each.record.id))
        records.remove(self.record)
        from ..features.attach import ssh_hosts

        ssh_hosts.remove(self.record.id)

    def prune_code(self) -> None:
        from ..remote.jobdir import snapshots

        self.backend.transport.call(snapshots.prune, self.record.folder)

    def _plan_next(self, status: Status, warn: submit.Say) -> list[submit.PlannedStage]:
        """The next stage, or the shards to requeue, under the limit that the user has agreed to."""
        former = parse_submission(self.folder.document(paths.submission(status.submission)))
        submission = former._replace(
            number=status.submission + 1,
            shards=list(status.needs_submit) if self.job.shards > 1 else None,
            requeues=former.requeues + bool(status.submission),
            only=former.only if status.submission else None,
        )
        return submit.plan(self.record, self.job, submission, status, warn)

    def advance(self) -> None:
        """Submit what waits for a client: the next stage, or a requeue."""
        status = self.status()  # Afresh: it may just have been cancelled.
        try:
            if status.needs_submit:
                if status.submission:
                    notices.say(f"job {self.record.id} is being requeued: {(status.reason or '').partition(';')[0]}")
                submit.submit(self._plan_next(status, lambda warning: None), force=False)
        except submit.SubmissionUnconfirmed:
            raise
        except GpuhopError as error:
            if self.status().needs_submit:  # Otherwise another command was quicker.
                raise GpuhopError(f"{error}\nTo go on from here: gpuhop resume {self.record.id}") from None

    def _has_lost_only_its_result(self, status: Status) -> bool:
        """Tell whether a run's success is in the journal, and no submission since has asked to run it again."""
        if status.state != "lost" or not status.counted["succeeded"]:
            return False
        later = range(self.progress.newest_submission + 1, status.submission + 1)
        return not any(self.folder.document(paths.submission(number)).get("only") for number in later)

    def _check_is_over(self, status: Status, force: bool) -> None:
        job_id = self.record.id
        if status.is_unreadable or (status.state == "lost" and not status.shards):
            raise GpuhopError(f"job {job_id} cannot be resumed: {status.reason}")
        if status.has_ended or (status.needs_submit and not status.rate) or (force and status.is_elsewhere):
            return
        if status.state != "unknown":
            raise GpuhopError(f"job {job_id} is already {status.state}. Try `gpuhop wait {job_id}`, or cancel it first")
        advice = "If you are sure that it is not, add --force" if status.is_elsewhere else "Try again later"
        raise GpuhopError(f"job {job_id} may still be running: {status.reason}. {advice}")

    def _patience(self, lost: Status, has_just_ended: bool) -> float:
        """On shared storage, a node's last writes can take a while to show."""
        if lost.reason == NOT_SEEN_YET:
            return _NFS_CACHE_SECONDS
        return self.backend.late_file_seconds if has_just_ended else 0.0


def _identity(status: Status) -> object:
    """Return something that changes whenever the job, or one of its stages, reaches a scheduler."""
    return [(each.submission, each.native_id) for each in [status, *status.stages]]
