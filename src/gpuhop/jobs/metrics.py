"""These functions ask the target for the metrics of a job's tasks."""

from collections.abc import Iterator, Sequence

from ..model.status import Status
from ..remote.host import metrics
from ..remote.host.metrics import Attempt, Query, TaskMetrics
from ..remote.jobdir.journal import RUNNING, SUCCEEDED
from ..remote.system import formatting
from .handle import JobHandle

MOST_AT_A_GLANCE = 1000  # Tasks that `status`, `why` and the live view read.
QUIET_SECONDS = 60.0

_GLANCE_BYTES = 8 << 20  # Of all logs together, and as much of all logger files.
_MIN_BYTES, _MAX_BYTES = 8 << 10, 256 << 10


def query(handle: JobHandle, status: Status, most_bytes: int | None, patterns: Sequence[str] = ()) -> Query:
    """Return how to read the job's tasks, with its own --pattern and these. `status` must be the handle's latest."""
    began = min((handle.progress.of_start(name).began for name in status.starts), default=0.0)
    own = handle.settings(status).pattern if status.starts else []
    return Query(most_bytes, [*own, *patterns], began if handle.job.parent else 0.0)


def read(handle: JobHandle, tasks: Sequence[int], how: Query) -> Iterator[TaskMetrics]:
    return handle.store.iterate(metrics.read, _attempts(handle, tasks), how)


def glance(handle: JobHandle, status: Status, tasks: Sequence[int]) -> dict[int, TaskMetrics]:
    """Return the last values of those tasks, from little more than the end of each log."""
    if not tasks:
        return {}
    share = _GLANCE_BYTES // len(tasks)
    how = query(handle, status, min(max(share, _MIN_BYTES), _MAX_BYTES))._replace(largest_file=max(share, _MAX_BYTES))
    return dict(zip(tasks, list(read(handle, tasks, how)), strict=True))


def worth_a_glance(handle: JobHandle, status: Status) -> list[int]:
    """Return the tasks that run, and those that have succeeded unless they are too many."""
    if status.stage or not status.starts:
        return []
    ledger = handle.progress.ledger
    running = list(ledger.tasks_in(RUNNING))[:MOST_AT_A_GLANCE] if status.state == "running" else []
    return running + (list(ledger.tasks_in(SUCCEEDED)) if status.tasks.succeeded <= MOST_AT_A_GLANCE else [])


def bad_losses(found: dict[int, TaskMetrics]) -> str | None:
    """Return a clause about the tasks whose loss is not finite, if there are any."""
    bad = {task: each.bad_loss for task, each in sorted(found.items()) if each.bad_loss}
    if not bad:
        return None
    task, (name, value) = next(iter(bad.items()))
    return f"the {name} of task {task} is {value}{_and_others(list(bad))}"


def quiet_tasks(found: dict[int, TaskMetrics]) -> str | None:
    """Return a clause about the running tasks that have gone quiet, if there are any."""
    seconds = {task: each.quiet_seconds or 0.0 for task, each in found.items()}
    quiet = sorted((task for task in seconds if seconds[task] >= QUIET_SECONDS), key=seconds.__getitem__, reverse=True)
    if not quiet:
        return None
    return f"task {quiet[0]} has printed nothing for {formatting.duration(seconds[quiet[0]])}{_and_others(quiet)}"


def _and_others(tasks: list[int]) -> str:
    others = formatting.ranges(sorted(tasks[1:]))
    listed = ", ".join([*others[:10], "..."] if others[10:] else others)
    return f" (likewise {'tasks' if tasks[2:] else 'task'} {listed})" if others else ""


def _attempts(handle: JobHandle, tasks: Sequence[int]) -> list[Attempt]:
    ledger = handle.progress.ledger
    return [
        Attempt(task, ledger.attempts[task] - 1, task not in ledger.running, ledger.restarted_at.get(task, 0.0))
        for task in tasks
    ]
