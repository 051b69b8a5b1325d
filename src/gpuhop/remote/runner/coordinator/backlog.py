"""The backlog holds the tasks that a start has still to run, in order."""

from collections import OrderedDict, deque
from typing import Callable, Hashable, Iterable, Iterator, List, Optional, Sequence, Tuple

from ...jobdir import changes
from ...jobdir.batch_script import has_own_allocation
from ...jobdir.changes import Change
from ...jobdir.journal import CANCELLED, UNFINISHED
from ...jobdir.spec import Job, Submission
from ...jobdir.starts import Start
from .recorder import Recorder

DeviceFilter = Callable[[Hashable], bool]


class Backlog:
    """A backlog is a queue of task numbers, in which tasks that were put back come first."""

    def __init__(self, fresh: Iterator[int]) -> None:
        self._fresh = deque([fresh])
        self._next_fresh = self._take_fresh()
        self._returned: "OrderedDict[int, Optional[DeviceFilter]]" = OrderedDict()

    def __bool__(self) -> bool:
        return self._next_fresh is not None or bool(self._returned)

    def extend(self, tasks: Iterator[int]) -> None:
        """Queue those tasks after all the others."""
        self._fresh.append(tasks)
        if self._next_fresh is None:
            self._next_fresh = self._take_fresh()

    def put_back(self, task: int, accepts: Optional[DeviceFilter] = None) -> None:
        """Queue a task again, before the fresh ones. With `accepts`, only a device that it accepts gets the task."""
        self._returned[task] = accepts

    def unpin(self) -> None:
        """Let every task that was put back run on any device."""
        self._returned = OrderedDict.fromkeys(self._returned)

    def first(self) -> Optional[int]:
        """Return the next task for any device, or None."""
        return next(iter(self._returned), self._next_fresh)

    def peek(self, device: Hashable) -> Optional[int]:
        """Return the next task that may run on this device, or None."""
        for task, accepts in self._returned.items():
            if accepts is None or accepts(device):
                return task
        return self._next_fresh

    def remove(self, task: int) -> None:
        """Remove a task that `peek` has returned, or that was cancelled. `fresh` must leave those out itself."""
        self._returned.pop(task, None)
        if task == self._next_fresh:
            self._next_fresh = self._take_fresh()

    def _take_fresh(self) -> Optional[int]:
        while self._fresh:
            task = next(self._fresh[0], None)
            if task is not None:
                return task
            self._fresh.popleft()
        return None


def reopen(start: Start, job: Job, submission: Submission, recorder: Recorder) -> Tuple[Backlog, int]:
    """Record which tasks this start reopens, and the changes so far. Return its backlog, and the size of that."""
    ledger, made = recorder.ledger, changes.read(start.folder)
    earlier, later = made[: submission.changes], made[submission.changes :]
    for change in earlier:  # `resume --task` undoes a cancellation that came before it, and no other.
        record_change(start, job, change, recorder)
    named = None if submission.only is None else of_shard(start, job, submission.only)
    is_requeue = start.restarts != start.unseen or submission.requeues
    if not is_requeue and not submission.keeps_failures:
        recorder.record({"event": "reopened", "shard": start.shard, "tasks": named})
    elif has_own_allocation(job) and ledger.states[start.shard] != CANCELLED:
        # As under sbatch, a script that is requeued runs again, however it had ended.
        recorder.record({"event": "reopened", "shard": start.shard, "tasks": [start.shard]})
    for change in later:
        record_change(start, job, change, recorder)
    chosen: Sequence[int] = range(start.shard, ledger.total, job.shards)
    if named is not None:
        chosen = [*named, *(task for change in later for task in of_shard(start, job, change.added_tasks))]

    def unfinished() -> Iterator[int]:
        return (task for task in chosen if ledger.states[task] in UNFINISHED)

    if start.unseen:  # What those starts did is gone, though the client may have seen it.
        recorder.record({"event": "reopened", "shard": start.shard, "tasks": list(unfinished())})

    count = ledger.counts(start.shard).pending if named is None else len(list(unfinished()))
    return Backlog(unfinished()), count


def record_change(start: Start, job: Job, change: Change, recorder: Recorder) -> None:
    """Put a change in the journal, unless an earlier start has."""
    if change.number > recorder.ledger.changes_taken.get(start.shard, 0):
        # The command that made the change may know of calls that have yet to reach this pod.
        total = recorder.ledger.total if job.takes_calls else change.total
        event = {"event": "changed", "shard": start.shard, "number": change.number, "total": total}
        recorder.record(
            dict(event, cancelled=[task for task in of_shard(start, job, change.cancelled) if task < total])
        )


def of_shard(start: Start, job: Job, tasks: Iterable[int]) -> List[int]:
    return [task for task in tasks if task % job.shards == start.shard]
