"""These functions read what job folders say about the state of their shards, for many jobs in one call."""

import functools
import os
import time
from enum import Enum
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence

from ..system import files, processes, wire
from ..system.causes import Cause
from ..system.errors import GpuhopError, explain
from . import calls, changes, dependencies, paths, starts
from .batch_script import native_indices
from .changes import Change
from .dependencies import Dependency
from .journal import Counts
from .result import CANCELLED, Outcome, Summary, parse_summary
from .spec import Job, read_job, read_submission

_HEARTBEAT_LIFE_SECONDS = 120.0


class Liveness(Enum):
    """This says whether a process is still running."""

    ALIVE = "alive"
    DEAD = "dead"
    OTHER_HOST = "other-host"  # Its process cannot be looked up from here.


_LIVENESS = {True: Liveness.ALIVE, False: Liveness.DEAD, None: Liveness.OTHER_HOST}


class ShardState(NamedTuple):
    """This is what a job folder says about the newest submission of one shard."""

    folder: str
    shard: int
    submission: int
    starts: List[str]  # Of every submission, oldest first.
    tasks: Counts
    is_cancelled: bool
    has_started: bool
    runner: Liveness  # Until the shard has started, this is about the command that submits it.
    summary: Optional[Summary]
    is_damaged: bool = False  # Whether the journal has changed since the summary ended it.
    pid: Optional[int] = None
    host: Optional[str] = None
    has_heartbeat: bool = False  # Whether a runner on another host has written its summary lately.
    log_tail: Optional[str] = None  # The last line of a runner that died.
    element: Optional[int] = None  # Its index, if it is an element of a scheduler's array.
    blocked: Optional[str] = None  # Why it never started, if a job that it waited for did not succeed.
    changes: int = 0  # How many changes the job has.

    @property
    def name(self) -> str:
        """A scheduler or a service knows the submission by this name."""
        name = paths.unique_name(os.path.basename(self.folder), self.submission, self.submitted_as)
        return name if self.element is None else paths.element_name(name, self.element)

    @property
    def submitted_as(self) -> int:
        """This is the shard whose script and id stand for this one. An array is submitted as a whole, as shard 0."""
        return self.shard if self.element is None else 0

    @property
    def is_carried_over(self) -> bool:
        """This tells whether it is an element that succeeded in the job that --from names, and so is not submitted."""
        return self.element is not None and not self.starts and self.tasks.succeeded == self.tasks.total

    @property
    def result(self) -> Optional[Summary]:
        """This is the summary, once the start has ended."""
        return self.summary if self.summary and self.summary.ended else None

    @property
    def own_ending(self) -> Optional[Outcome]:
        """This is how it has ended by the job folder alone, or None if it has not, or is to run again."""
        if self.blocked:
            return Outcome("cancelled", self.blocked, Cause.DEPENDENCY_FAILED)
        if self.is_carried_over:
            return Outcome("succeeded", None, exit_code=0)
        if self.has_missed_tasks and self.result and self.result.state == "succeeded":
            return CANCELLED if self.is_cancelled else None
        result = None if self.asks_for_requeue else self.result
        return result and Outcome(result.state, result.reason, result.cause, result.exit_code)

    @property
    def has_missed_tasks(self) -> bool:
        """Tell whether it has ended without tasks that were added too late for it."""
        return bool(self.result and self.result.tasks.total < self.tasks.total and self.tasks.pending)

    @property
    def asks_for_requeue(self) -> bool:
        return bool(self.summary and self.summary.requeue)


class JobState(NamedTuple):
    """This is the state of each shard of a job, or why its folder could not be read."""

    submission: int = 0  # The newest.
    shards: Sequence[ShardState] = ()
    error: Optional[str] = None
    is_gone: bool = False
    dependencies: Sequence[Dependency] = ()  # Of the newest submission, while a shard has yet to start.
    must_notify: bool = False  # Whether --notify or --on-end has yet to be carried out.


@wire.endpoint
def job_states(folders: List[str]) -> List[JobState]:
    return [job_state(folder) for folder in folders]


def job_state(folder: str) -> JobState:
    try:
        return _read_job_state(folder)
    except GpuhopError as error:
        return JobState(error=str(error))
    except OSError as error:
        if os.path.exists(folder):
            return JobState(error=explain(error))
        return JobState(error=f"its folder is gone: {folder}", is_gone=True)


@wire.endpoint
def list_jobs(root: str, known: List[str]) -> List[Job]:
    """Return this user's submitted jobs under a root, without their tasks, apart from the ids in `known`."""
    found = []
    for job_id in {name for name in files.list_folder(f"{root}/jobs") if not name.startswith(".")}.difference(known):
        folder = f"{root}/jobs/{job_id}"
        try:
            if os.path.exists(f"{folder}/{paths.submission(1)}") and os.stat(folder).st_uid == os.getuid():
                found.append(read_job(folder)._replace(id=job_id, tasks={}, done=[], matched=None))
        except (GpuhopError, OSError):
            continue
    return found


def count_tasks(state: ShardState) -> Counts:
    """Count a shard's tasks from its journals and the job's changes."""
    made = changes.read(state.folder, up_to=state.changes)
    return _count_tasks(state.folder, read_job(state.folder), state.shard, state.starts, made)


def next_attempt(folder: str) -> int:
    """Return the number of the first task's next attempt."""
    return starts.replay(folder, read_job(folder), 0, starts.list_starts(folder, 0)).attempts[0]


def submitted_at(state: ShardState) -> float:
    """Return when the shard was submitted, by the times of its files, or 0 if there are none."""
    names = (paths.submission(state.submission), paths.native_id(state.submission, state.submitted_as))
    written = (f"{state.folder}/{name}" for name in names)
    return max((os.path.getmtime(path) for path in written if os.path.exists(path)), default=0.0)


def runner_log_tail(folder: str, start: str) -> Optional[str]:
    """Return the last line that a runner wrote, or why it could not write one."""
    usage = os.statvfs(folder)
    if usage.f_blocks and not usage.f_bavail:
        return "the disk is full"
    return starts.log_tail(f"{folder}/{paths.runner_log(start)}")


def _count_tasks(folder: str, job: Job, shard: int, names: List[str], made: Sequence[Change] = ()) -> Counts:
    ledger = starts.replay(folder, job, shard, names)
    ledger.anticipate(made, shard)
    return ledger.counts(shard)


def _with_changes(state: ShardState, job: Job, made: Sequence[Change]) -> ShardState:
    """Return the state with counts that include the changes which its runner has not taken up."""
    state = state._replace(changes=len(made))
    summary = state.summary
    if summary and summary.changes >= len(made) and summary.tasks == state.tasks:
        return state
    return state._replace(tasks=_count_tasks(state.folder, job, state.shard, state.starts, made))


def _with_unread_calls(state: ShardState) -> ShardState:
    """Return the state with counts that include the calls which no runner has read. One that runs is about to."""
    if state.summary and not state.result and state.runner is not Liveness.DEAD:
        return state
    unread = max(calls.count(state.folder) - state.tasks.total, 0)
    return state._replace(
        tasks=state.tasks._replace(total=state.tasks.total + unread, pending=state.tasks.pending + unread)
    )


def _read_job_state(folder: str) -> JobState:
    job = read_job(folder)
    names = os.listdir(f"{folder}/{paths.SUBMISSIONS}")
    numbers = sorted(int(name[:-5]) for name in names if name.endswith(".json") and name[:-5].isdigit()) or [0]
    newest = dict.fromkeys(range(job.shards), numbers[-1])
    if job.shards > 1:  # A resume submits only the shards that have work left.
        for number in numbers:
            included = files.read_json(f"{folder}/{paths.submission(number)}").get("shards")
            newest.update(dict.fromkeys(included or range(job.shards), number))
    by_shard: Dict[int, List[str]] = {shard: [] for shard in newest}
    for name in starts.list_starts(folder):
        by_shard.setdefault(paths.parse_start(name)[0], []).append(name)
    cancelled = {number for number in numbers if f"{number}.cancel" in names}
    # An array's submission lists thousands of shards, and is read once for all of them.
    is_submitting = functools.lru_cache(maxsize=None)(functools.partial(_is_submitting, folder))
    shards = [
        _read_shard(folder, job, shard, by_shard[shard], number, number in cancelled, is_submitting)
        for shard, number in newest.items()
    ]
    made = changes.read(folder, up_to=changes.count(names))
    if made:
        shards = [_with_changes(shard, job, made) for shard in shards]
    if job.takes_calls:
        shards = [_with_unread_calls(shards[0])]
    for shard, index in enumerate(native_indices(job)):
        shards[shard] = shards[shard]._replace(element=index)
    state = JobState(numbers[-1], shards, must_notify=os.path.basename(paths.NOTIFY) in names)
    if not job.after or all(shard.has_started for shard in shards):
        return state
    if os.path.basename(paths.blocked(state.submission)) in names:
        reason = files.read_json(f"{folder}/{paths.blocked(state.submission)}")["reason"]
        return with_blocked_shards(state, reason)
    return state._replace(dependencies=dependencies.of(read_submission(folder, state.submission)))


def with_blocked_shards(state: JobState, reason: str) -> JobState:
    """Return the state with that reason on each shard that has not started."""
    shards = [
        shard if shard.has_started or shard.is_carried_over else shard._replace(blocked=reason, is_cancelled=True)
        for shard in state.shards
    ]
    return state._replace(shards=shards, dependencies=())


def _read_shard(
    folder: str,
    job: Job,
    shard: int,
    names: List[str],
    submission: int,
    is_cancelled: bool,
    is_submitting: Callable[[int], bool],
) -> ShardState:
    """Return the state of a shard whose starts have these names."""
    summary = _read_summary(folder, names[-1]) if names else None
    if summary and summary.ended and summary.submission == submission and not _is_damaged(folder, names[-1], summary):
        return ShardState(folder, shard, submission, names, summary.tasks, is_cancelled, True, Liveness.DEAD, summary)

    owner = starts.read_optional(f"{folder}/{paths.owner(names[-1])}") if names else None
    if not names or (owner and owner["submission"] < submission):
        submitter = _LIVENESS[is_submitting(submission)]
        # A runner may have started since, and its submitter gone. Where there are shards, a scheduler tells of that.
        if job.shards == 1 and starts.list_starts(folder) != names:
            return _read_shard(folder, job, shard, starts.list_starts(folder), submission, is_cancelled, is_submitting)
        tasks = _count_tasks(folder, job, shard, names)
        return ShardState(folder, shard, submission, names, tasks, is_cancelled, False, submitter, None)

    runner = _LIVENESS[starts.runner_is_alive(folder, names[-1])]
    summary = _read_summary(folder, names[-1])  # Again: it may have ended in between.
    is_damaged = bool(summary and summary.ended and _is_damaged(folder, names[-1], summary))
    if summary and is_damaged:
        summary = summary._replace(ended=None)
    is_current = summary and (runner is not Liveness.DEAD or summary.ended)
    is_recent = summary is not None and time.time() - summary.updated < _HEARTBEAT_LIFE_SECONDS
    return ShardState(
        folder=folder,
        shard=shard,
        submission=submission,
        starts=names,
        tasks=summary.tasks if summary and is_current else _count_tasks(folder, job, shard, names),
        is_cancelled=is_cancelled,
        has_started=True,
        runner=runner,
        summary=summary,
        is_damaged=is_damaged,
        pid=owner["pid"] if owner else None,
        host=owner["host"] if owner else None,
        has_heartbeat=runner is Liveness.OTHER_HOST and is_recent,
        log_tail=runner_log_tail(folder, names[-1]) if runner is Liveness.DEAD and not is_current else None,
    )


def _is_submitting(folder: str, submission: int) -> bool:
    """Tell whether the command that claimed a submission is still at work on this host."""
    submitter = (starts.read_optional(f"{folder}/{paths.submission(submission)}") or {}).get("submitter")
    # After Ctrl-C, the command that was submitting the job cancels it, and must not wait for itself.
    is_cancelled = os.path.exists(f"{folder}/{paths.cancellation(submission)}")
    if is_cancelled and (submission == 0 or submitter == processes.identity()):
        return False
    return bool(submitter and processes.is_alive(submitter))


def _read_summary(folder: str, start: str) -> Optional[Summary]:
    document = starts.read_optional(f"{folder}/{paths.summary(start)}")
    return parse_summary(document) if document else None


def _is_damaged(folder: str, start: str, summary: Summary) -> bool:
    """Tell whether a start's journal is missing, or has changed in size since it ended. Then its result is void."""
    try:
        fd = os.open(f"{folder}/{paths.journal(start)}", os.O_RDONLY)  # NFS may answer a bare stat from its cache.
    except FileNotFoundError:
        return True
    try:
        return os.fstat(fd).st_size != summary.journal_bytes
    finally:
        os.close(fd)
