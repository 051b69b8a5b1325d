"""The backlog holds the tasks that a start has still to run, in order."""

from collections import OrderedDict
from typing import Callable, Hashable, Iterator, Optional, Tuple

from ...jobdir.batch_script import has_own_allocation
from ...jobdir.journal import INTERRUPTED, PENDING, Ledger
from ...jobdir.spec import Job, Submission
from ...jobdir.starts import Start
from .recorder import Recorder

DeviceFilter = Callable[[Hashable], bool]


class Backlog:
    """A backlog is a queue of task numbers, in which tasks that were put back come first."""

    def __init__(self, fresh: Iterator[int]) -> None:
        self._fresh = fresh
        self._next_fresh = next(fresh, None)
        self._returned: "OrderedDict[int, Optional[DeviceFilter]]" = OrderedDict()

    def __bool__(self) -> bool:
        return self._next_fresh is not None or bool(self._returned)

    def put_back(self, task: int, accepts: Optional[DeviceFilter] = None) -> None:
        """Queue a task again, before the fresh ones. With `accepts`, only a device that it accepts gets the task."""
        self._returned[task] = accepts

    def unpin(self) -> None:
        """Let every task that was put back run on any device."""
        self._returned = OrderedDict.fromkeys(self._returned)

    def peek(self, device: Hashable) -> Optional[int]:
        """Return the next task that may run on this device, or None."""
        for task, accepts in self._returned.items():
            if accepts is None or accepts(device):
                return task
        return self._next_fresh

    def remove(self, task: int) -> None:
        """Remove the task that `peek` has returned."""
        if task in self._returned:
            del self._returned[task]
        else:
            self._next_fresh = next(self._fresh, None)


def reopen(start: Start, job: Job, submission: Submission, ledger: Ledger, recorder: Recorder) -> Tuple[Backlog, int]:
    """Record which tasks this start reopens. Return its backlog, and the number of tasks in that."""
    mine = range(start.shard, job.total, job.shards)
    chosen = None if submission.only is None else [task for task in submission.only if task in mine]
    if start.restarts == start.unseen and not submission.requeues:  # After a requeue, what has failed stays failed.
        recorder.record({"event": "reopened", "shard": start.shard, "tasks": chosen})
    elif has_own_allocation(job):  # As under sbatch, a script that is requeued runs again, however it had ended.
        recorder.record({"event": "reopened", "shard": start.shard, "tasks": list(mine)})

    def unfinished() -> Iterator[int]:
        return (task for task in (mine if chosen is None else chosen) if ledger.states[task] in (PENDING, INTERRUPTED))

    if start.unseen:  # What those starts did is gone, though the client may have seen it.
        recorder.record({"event": "reopened", "shard": start.shard, "tasks": list(unfinished())})

    count = ledger.counts(start.shard).pending if chosen is None else len(list(unfinished()))
    return Backlog(unfinished()), count
