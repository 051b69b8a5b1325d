"""`Standings` are how far a job's running tasks have come, and which task is the best so far."""

import math
import shlex

from ...jobs import metrics
from ...jobs.handle import JobHandle
from ...model.status import Status
from ...remote.host.metrics import TaskMetrics
from ...remote.jobdir.journal import SUCCEEDED
from ...remote.metrics import names
from ...remote.system import formatting
from ...remote.system.files import Json, json_number
from . import best, html
from .rows import Row


class Standings:
    """This reads the running tasks afresh at each update, and a task that has succeeded only once."""

    def __init__(self, handle: JobHandle) -> None:
        self._handle = handle
        self._found: dict[int, TaskMetrics] = {}
        self._final: set[int] = set()
        self._goal: best.Goal | None = None
        self.best: best.Best | None = None

    def update(self, status: Status) -> None:
        """Read what is new. `status` must be the handle's latest."""
        handle, ledger = self._handle, self._handle.progress.ledger
        tasks = metrics.worth_a_glance(handle, status)
        self._final.difference_update(ledger.running)
        self._found.update(metrics.glance(handle, status, [task for task in tasks if task not in self._final]))
        self._found = {task: self._found[task] for task in tasks}
        self._final = {task for task in tasks if task not in ledger.running}
        rows = [_row(handle, task, each.metrics)._replace(aliases=each.aliases) for task, each in self._found.items()]
        known = list(dict.fromkeys(name for row in rows for name in row.metrics if name not in row.parameters))
        objective = best.of_settings(handle.settings(status))
        if objective:
            self._goal = objective._replace(metric=best.resolve(objective.metric, known) or objective.metric)
        else:
            self._goal = best.guess(rows, known)
        if status.tasks.succeeded > metrics.MOST_AT_A_GLANCE:
            self.best = best_in_journal(handle, status)
        else:
            self.best = best.rank(rows, self._goal) if self._goal and ledger.total > 1 else None

    def progress(self, task: int) -> str:
        """Return a running task's counters and its main metric, and say if it has gone quiet."""
        parts = [f"{name}={html.number(value)}" for name, value in self._shown(task).items()]
        quiet = self._found[task].quiet_seconds if task in self._found else None
        if quiet and quiet >= metrics.QUIET_SECONDS:
            parts.append(f"(quiet for {formatting.duration(quiet)})")
        return " ".join(parts)

    def progress_as_json(self, task: int) -> Json | None:
        if task not in self._found or task in self._final:
            return None
        shown = {name: json_number(value) for name, value in self._shown(task).items()}
        return {"metrics": shown, "quiet_seconds": self._found[task].quiet_seconds}

    def describe_best(self) -> str | None:
        return describe(self.best) if self.best else None

    def problems(self) -> list[str]:
        """Return a sentence about losses that are not finite, and one about tasks that have gone quiet."""
        bad, quiet = metrics.bad_losses(self._found), metrics.quiet_tasks(self._found)
        found = [f"{bad}. --stop-on-nan fails such a task"] if bad else []
        return found + ([f"{quiet}. --task-idle fails such a task"] if quiet else [])

    def _shown(self, task: int) -> dict[str, float]:
        if task not in self._found or task in self._final:
            return {}
        found = self._found[task]
        counters = {names.counter_kind(name): name for name in found.metrics if names.counter_kind(name)}
        main = best.resolve(self._goal.metric, found.metrics) if self._goal else None
        if main is None:  # It has yet to be validated for the first time, or its metrics have no telling names.
            own = best.guess([_row(self._handle, task, found.metrics)], found.metrics)
            others = [name for name in found.metrics if not names.counter_kind(name)]
            main = own.metric if own else next(reversed(others), None)
        chosen = [*counters.values(), main, found.bad_loss[0] if found.bad_loss else None]
        return {name: found.metrics[name] for name in chosen if name and name in found.metrics}


def best_in_journal(handle: JobHandle, status: Status) -> best.Best | None:
    """Return the best task by the values that the runner has recorded for --minimize or --maximize."""
    goal, ledger = best.of_settings(handle.settings(status)), handle.progress.ledger
    values = {task: value for task, value in ledger.search.values.items() if ledger.states[task] == SUCCEEDED}
    finite = sorted(task for task, value in values.items() if math.isfinite(value))
    if goal is None or not finite or handle.job.done:  # The journal has no values of tasks that were carried over.
        return None
    task = (max if goal.is_highest else min)(finite, key=values.__getitem__)
    return best.Best(goal, [_row(handle, task, {goal.metric: values[task]})])


def describe(found: best.Best) -> str:
    return f"{found.goal.metric}={html.number(found.value)} in {found.rows[0].label}"


def _row(handle: JobHandle, number: int, values: dict[str, float]) -> Row:
    task = handle.tasks[number]
    return Row(handle.progress.ledger.status(number, 0.0), task.parameters, task.line or shlex.join(task.argv), values)
