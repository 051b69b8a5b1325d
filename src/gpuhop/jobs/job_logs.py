"""`copy_logs` chooses which of a job's logs `logs` and `Job.logs` mean, and copies them to a stream."""

from ..model.log import log
from ..model.status import Status
from ..remote.jobdir import paths
from ..remote.jobdir.journal import DONE, FAILURES, SUCCEEDED
from ..remote.system import formatting
from ..remote.system.errors import GpuhopError
from ..remote.system.files import Json
from . import stages
from .handle import JobHandle
from .logs import LogCopier, LogStream, Write
from .observer import Observer
from .stage_logs import StageLogs


def copy_logs(
    handle: JobHandle,
    task: int | None,
    write: Write,
    follow: bool = False,
    attempt: int | None = None,
    member: int | None = None,
    setup: bool = False,
    stage: str | None = None,
    write_stages: Write | None = None,
) -> None:
    """Write the logs of a job, or of one of its tasks, attempts or stages, or of its setup.

    `member` chooses one node or rank. `write_stages` gets the output of the stages that run while the job is followed.
    """
    if stage and stage not in handle.stages:
        raise GpuhopError(f"job {handle.record.id} has no {stage} stage")
    if handle.stages and not stage and task is None:
        stage = _stage_to_show(handle.status(), follow)
    handle = handle.stages[stage] if stage else handle
    if task is not None:
        handle.check_task(task)
    elif handle.record.kind == "run":
        task = 0
    status = handle.status()
    ledger = handle.progress.ledger
    if member and not setup and any(ledger.attempts) and member >= max(ledger.members.values(), default=1):
        raise GpuhopError(f"job {status.record.id} has no node or rank {member}. They are counted from 0")
    if attempt is not None:
        _show_attempt(handle, task, attempt, member, write)
    elif (
        setup
        or stage == stages.ENV
        or (status.has_ended and not any(ledger.attempts) and (task is None or ledger.states[task] != SUCCEEDED))
    ):
        _show_setup(handle, status, member or 0, write)
    else:
        _show_tasks(handle, status, task, member, follow, write, write_stages)


def _stage_to_show(status: Status, follow: bool) -> str | None:
    """Return the stage whose output to show while the job itself has not started: the last that has run."""
    begun = [stage.record.name for stage in status.stages if stage.starts and stage.seconds is not None]
    if (status.starts and not status.stage) or not begun or (follow and not status.has_ended):
        return None
    log.info(f"this is the output of the {begun[-1]} stage; the job itself has not started")
    return begun[-1]


def _show_attempt(handle: JobHandle, task: int | None, attempt: int, member: int | None, write: Write) -> None:
    if task is None:
        raise GpuhopError("--attempt needs --task")
    attempts = handle.progress.ledger.attempts[task]
    if attempt >= attempts:
        raise GpuhopError(f"task {task} has had {formatting.count(attempts, 'attempt')}, counted from 0")
    stream = LogStream(handle.store, write, prefixed=False, only_member=member)
    stream.open(task, attempt, handle.progress.ledger.members.get(attempt, 1))
    stream.finish()


def _show_setup(handle: JobHandle, status: Status, node: int, write: Write) -> None:
    if status.starts:
        LogCopier(handle.store, paths.setup_log(status.starts[-1], node), write).finish()
    if status.has_ended and status.reason:
        log.info(f"job {status.record.id}: {status.state}: {status.reason}")


def _show_tasks(
    handle: JobHandle,
    status: Status,
    task: int | None,
    member: int | None,
    follow: bool,
    write: Write,
    write_stages: Write | None,
) -> None:
    ledger = handle.progress.ledger
    stream = LogStream(handle.store, write, prefixed=task is None, only_task=task, only_member=member)
    numbers = range(handle.record.total) if task is None else [task]
    for number in numbers:
        if ledger.attempts[number] or ledger.states[number] == SUCCEEDED:  # It may have been carried over.
            attempt = ledger.attempts[number] - 1
            stream.open(number, attempt, ledger.members.get(attempt, 1))
            if not (follow and number in ledger.running):
                stream.close(number)
    stream.copy()
    if not any(ledger.attempts[number] or ledger.states[number] == SUCCEEDED for number in numbers):
        what = "no task has" if task is None else f"task {task} has not"
        log.info(f"{what} started; job {status.record.id} is {status.state}")
    if follow:
        for current in handle.watch(_Follower(stream, StageLogs(handle, write_stages if status.stage else None))):
            if current.needs_submit and not current.rate:
                log.info(f"job {current.record.id} is queued: {current.reason}")
                break
            if task is not None and ledger.states[task] in (*DONE, *FAILURES) and handle.record.kind == "sweep":
                break
        stream.finish()


class _Follower(Observer):
    """This observer copies the new output of a job's stages and tasks at each poll."""

    def __init__(self, stream: LogStream, stages: StageLogs) -> None:
        self._stream = stream
        self._stages = stages

    def on_event(self, event: Json) -> None:
        self._stream.on_event(event)

    def update(self, status: Status) -> None:
        self._stages.update(status)
        self._stream.copy()
