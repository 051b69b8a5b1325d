"""These endpoints submit, query and cancel jobs on the login node of any `Scheduler`."""

import contextlib
import os
import time
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from ..gpus.capacity import Capacity
from ..jobdir import dependencies, file_access, notifications, paths, secrets, shard_state, starts, submissions
from ..jobdir.batch_script import has_own_allocation, native_indices
from ..jobdir.dependencies import Dependency
from ..jobdir.shard_state import JobState, ShardState
from ..jobdir.spec import Job, Settings, Submission, read_job
from ..system import files, wire
from ..system.backoff import wait_until
from ..system.errors import GpuhopError
from . import after, load
from .base import Config, NativeState, Phase, Scheduler, ScriptHeader
from .site import Defaults, Refusal
from .submit import id_of, refuse_to_start, submit_shards

_LOG_TAIL_BYTES = 8192
_CLOCK_SECONDS = 2.0  # By how much the file system's clock may differ from ours.
_SECONDS_TO_END = 15.0  # What a runner gets beyond the grace period, before the scheduler is told to end it.


class Queue(NamedTuple):
    """This is one answer of the scheduler. A client that polls sends it back, to have it used again."""

    asked: float
    jobs: Dict[str, NativeState]  # By name.
    history: Dict[str, NativeState]  # Of the jobs that the queue no longer lists.
    error: Optional[str] = None


class SchedulerView(NamedTuple):
    """This is what the scheduler, and the files that it left, say about one shard."""

    native: Optional[NativeState]
    submitted_id: Optional[str]
    is_new: bool = False  # It was submitted after the scheduler was asked.
    logged_state: Optional[str] = None  # How the scheduler's own lines in the log say that it ended.


class BatchJob(NamedTuple):
    """This is a job's state by its folder, together with the scheduler's view of each shard."""

    state: JobState
    views: List[SchedulerView]  # One for each shard.


@wire.endpoint
def submit(
    folder: str,
    name: str,
    config: Config,
    submission: Submission,
    scripts: Sequence[Tuple[int, str]],
    secret_values: Dict[str, str],
    token: str,
) -> None:
    """Submit a job's shards to the scheduler of that name. `scripts` pairs each shard with its script.

    A native array has one script for all of its shards.
    """
    scheduler, by_shard, job = load(name, config), dict(scripts), read_job(folder)
    elements = (submission.shards or range(job.shards)) if native_indices(job) else []
    awaited = _ids_of_stage(submission.after) if submission.after else []
    if submission.dependencies:
        queue = _ask(scheduler)
        if queue.error:
            raise GpuhopError(f"{scheduler.title} does not answer: {queue.error}")
        waiting = _dependency_state(scheduler, folder, dependencies.of(submission), queue)
        if waiting.failure:
            refuse_to_start(folder, submission, token, waiting.failure)
            return
        awaited += waiting.native_ids

    def submit_one(shard: int) -> str:
        for element in elements:
            secrets.store(folder, submission.number, element, secret_values)
        path = f"{folder}/{paths.script(submission.number, shard, scheduler.script_suffix)}"
        files.write_atomically(path, os.fsencode(by_shard[shard]), sync=False)
        return scheduler.submit_after_all(by_shard[shard], awaited)

    def find(shard: int) -> Optional[str]:
        wanted = paths.unique_name(os.path.basename(folder), submission.number, shard)
        found = (native.id for known, native in scheduler.query().items() if paths.array_name(known) == wanted)
        return next(map(paths.array_name, found), None)

    submit_shards(folder, submission, list(by_shard), {} if elements else secret_values, token, submit_one, find)


@wire.endpoint
def states(name: str, config: Config, folders: List[str], queue: Optional[Queue]) -> Tuple[List[BatchJob], Queue]:
    """Return the state of those jobs, and the scheduler's answer. Given a former answer, ask it nothing."""
    scheduler = load(name, config)
    # The scheduler first: once it says that a job has ended, the folder is final.
    current = queue or _ask(scheduler)
    jobs = shard_state.job_states(folders)
    if queue is None:
        current = current._replace(history=_history(scheduler, jobs, current))
    found = []
    for job in jobs:
        pairs = [_view(scheduler, shard, current) for shard in job.shards]
        found.append(BatchJob(job._replace(shards=[shard for shard, _ in pairs]), [view for _, view in pairs]))
        if job.dependencies:
            found[-1] = _with_dependencies(scheduler, found[-1], current)
    return found, current


@wire.endpoint
def cancel(folder: str, name: str, config: Config, grace: float) -> None:
    """Cancel a job. A runner is first asked to stop by itself, which keeps the grace period and MPS's safe order."""
    scheduler = load(name, config)
    (job,), queue = states(name, config, [folder], None)
    if queue.error:
        submissions.mark_cancelled(folder, job.state.submission)
        raise GpuhopError(f"{scheduler.title} does not answer: {queue.error}\nThe job will stop itself if it runs")
    running: Dict[str, ShardState] = {}
    waiting: Dict[str, ShardState] = {}
    for shard, view in zip(job.state.shards, job.views):
        if view.native and view.native.phase is Phase.RUNNING and shard.has_started:
            running[view.native.id] = shard
        elif view.native and view.native.phase is not Phase.ENDED:
            waiting[view.native.id] = shard
    for shard in [*running.values(), *waiting.values()] or job.state.shards:
        submissions.mark_cancelled(folder, shard.submission)
    if waiting:
        scheduler.cancel(list(waiting))
    if running:
        if not has_own_allocation(read_job(folder)):  # There, the runner passes the signal on to the script.
            scheduler.request_stop(list(running))
        newest = [shard.starts[-1] for shard in running.values()]
        wait_until(lambda: all(starts.has_ended(folder, start) for start in newest), grace + _SECONDS_TO_END, 0.1)
        if not waiting:  # Then the last runner sends the notification, which `scancel` would cut short.
            wait_until(lambda: not notifications.is_due(folder), _SECONDS_TO_END, 0.1)
        scheduler.cancel(list(running))
    for shard in job.state.shards:
        secrets.remove(folder, shard.submission, shard.shard)


@wire.endpoint
def defaults(name: str, config: Config) -> Defaults:
    return load(name, config).defaults()


@wire.endpoint
def check_request(name: str, config: Config, job: Job, settings: Settings, header: ScriptHeader) -> Optional[Refusal]:
    return load(name, config).check_request(job, settings, config, header)


@wire.endpoint
def capacity(name: str, config: Config) -> Capacity:
    return load(name, config).capacity()


@wire.endpoint
def architectures(name: str, config: Config) -> List[str]:
    return load(name, config).architectures(config)


def _ids_of_stage(folder: str) -> List[str]:
    """Return the id of a stage, or none if a dependency has blocked it, and so blocks the job too."""
    stage = shard_state.job_state(folder)
    if stage.shards[0].blocked:
        return []
    return [files.read_bytes(f"{folder}/{paths.native_id(stage.submission, 0)}").decode()]


def _dependency_state(
    scheduler: Scheduler, folder: str, wanted: Sequence[Dependency], queue: Queue
) -> after.DependencyState:
    def look_up(shard: ShardState) -> Optional[NativeState]:
        native = queue.jobs.get(shard.name) or queue.history.get(shard.name) or _saved_state(shard)
        native_id = None if native or shard.is_carried_over else id_of(shard)
        if native_id and shard_state.submitted_at(shard) >= queue.asked - _CLOCK_SECONDS:
            return NativeState(native_id, Phase.QUEUED, "")
        return native

    return after.state_of(folder, wanted, scheduler, look_up)


def _with_dependencies(scheduler: Scheduler, job: BatchJob, queue: Queue) -> BatchJob:
    """Return the job with what it waits for, or with why the scheduler has cancelled it."""
    unstarted = [view for shard, view in zip(job.state.shards, job.views) if not shard.has_started]
    folder = job.state.shards[0].folder
    if queue.error or job.state.shards[0].is_cancelled or not any(view.submitted_id for view in unstarted):
        return job
    waiting = _dependency_state(scheduler, folder, job.state.dependencies, queue)
    if any(view.is_new or (view.native and view.native.phase is not Phase.ENDED) for view in unstarted):
        reason = dependencies.waiting_reason(waiting.awaited) if waiting.awaited else None
        if waiting.failure and not waiting.replaced:
            reason = f"{waiting.failure}, so {scheduler.title} is about to cancel it"
        return job._replace(views=[_queued_for(view, reason) for view in job.views]) if reason else job
    failure = waiting.failure or (waiting.replaced and dependencies.failure_reason(waiting.replaced, None))
    if not failure:
        return job
    with contextlib.suppress(OSError):
        dependencies.block(folder, job.state.submission, failure)
    return job._replace(state=shard_state.with_blocked_shards(job.state, failure))


def _queued_for(view: SchedulerView, reason: str) -> SchedulerView:
    if view.native and view.native.phase is Phase.QUEUED:
        return view._replace(native=view.native._replace(reason=reason, cause=None))
    return view


def _ask(scheduler: Scheduler) -> Queue:
    asked = time.time()
    try:
        return Queue(asked, scheduler.query(), {})
    except GpuhopError as error:
        return Queue(asked, {}, {}, str(error))


def _history(scheduler: Scheduler, jobs: List[JobState], queue: Queue) -> Dict[str, NativeState]:
    """Ask how the shards ended that the queue has forgotten, unless that has been saved."""
    forgotten = []
    for shard in (shard for job in jobs for shard in job.shards):
        if shard.submission and shard.name not in queue.jobs and not _saved_state(shard):
            forgotten.append(id_of(shard))
    ids = [native_id for native_id in forgotten if native_id]
    return scheduler.history(ids) if ids else {}


def _view(scheduler: Scheduler, shard: ShardState, queue: Queue) -> Tuple[ShardState, SchedulerView]:
    """Return the shard with what more the folder says when it does not run, and the scheduler's view of it.

    Once the shard has ended, this saves the scheduler's last state and removes the shard's secrets.
    """
    saved = _saved_state(shard)
    native = queue.jobs.get(shard.name) or queue.history.get(shard.name) or saved
    view = SchedulerView(native, id_of(shard))
    if native is None and shard_state.submitted_at(shard) >= queue.asked - _CLOCK_SECONDS:
        return shard, view._replace(is_new=True)
    if native and native.phase is Phase.RUNNING:
        return shard, view
    if shard.starts and not shard.result:
        shard = shard._replace(tasks=shard_state.count_tasks(shard))
    if native and native.phase is not Phase.ENDED:
        return shard, view

    log = _read_text(shard.folder, paths.scheduler_log(shard.submission, shard.shard, shard.element), -_LOG_TAIL_BYTES)
    tail = shard_state.runner_log_tail(shard.folder, shard.starts[-1]) if shard.has_started else None
    shard = shard._replace(log_tail=tail or "".join(log.strip().splitlines()[-1:]))
    if native and not _may_be_requeued(scheduler, shard, queue):
        _clean_up(shard, native if saved is None or saved.state != native.state else None)
    elif native is None and view.submitted_id and not queue.error:
        _clean_up(shard, None)
    return shard, view._replace(logged_state=scheduler.state_in_log(log))


def _may_be_requeued(scheduler: Scheduler, shard: ShardState, queue: Queue) -> bool:
    if shard.name not in queue.jobs:
        return False
    script = _read_text(shard.folder, paths.script(shard.submission, shard.submitted_as, scheduler.script_suffix), 0)
    return scheduler.may_requeue(queue.jobs[shard.name].state, script)


def _clean_up(shard: ShardState, ending: Optional[NativeState]) -> None:
    """Remove the secrets of a shard that has ended, and save its ending, which the scheduler will forget."""
    with contextlib.suppress(OSError):
        if ending:
            document = {"id": ending.id, "state": ending.state, "reason": ending.reason}
            path = f"{shard.folder}/{paths.native_state(shard.submission, shard.shard)}"
            files.write_atomically(path, files.pack(document), sync=False)
        secrets.remove(shard.folder, shard.submission, shard.shard)


def _saved_state(shard: ShardState) -> Optional[NativeState]:
    saved = starts.read_optional(f"{shard.folder}/{paths.native_state(shard.submission, shard.shard)}")
    return NativeState(saved["id"], Phase.ENDED, saved["state"]) if saved else None


def _read_text(folder: str, name: str, offset: int) -> str:
    return os.fsdecode(file_access.read(f"{folder}/{name}", offset) or b"")
