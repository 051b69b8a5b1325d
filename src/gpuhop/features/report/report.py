"""A `Report` joins the results of one or more jobs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...jobs.handle import JobHandle
from ...model.status import Record
from ...remote.jobdir import paths
from ...remote.metrics import names
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from . import best, collect, job_page, results_page, samples
from .groups import Groups
from .html import Html
from .rows import Row
from .sweep import Sweep, extremes_in
from .usage import Usage

_NAMES_SHOWN = 12


class Request(NamedTuple):
    """These are the options of `report` that decide what is in it."""

    sort: Sequence[str] = ()
    metrics: Sequence[str] = ()  # Globs.
    over: Sequence[str] = ()
    patterns: Sequence[str] = ()
    whole_logs: bool = False


class Report:
    """A report has a table of tasks and, with `over`, one of settings."""

    def __init__(self, records: Sequence[Record], request: Request, warn: collect.Warn) -> None:
        self._request = request
        self._reading = collect.Reading(request.whole_logs, request.patterns, extremes_in(request.sort))
        self._warnings: list[str] = []
        self._activity: job_page.Activity | None = None
        self._jobs = []
        rows = []
        for record in records:
            handle = JobHandle(record)
            handle.store.preload(paths.TASKS)
            status = handle.status()
            if not status.shards:
                raise GpuhopError(f"job {record.id} cannot be read: {status.reason}")
            label = record.id if len(records) > 1 else ""
            self._jobs.append((label, handle, status))
            rows += collect.rows(handle, status, self._reading, label, self._warnings.append)
        if len(records) > 1:
            rows = _spelt_alike(rows)
        for pattern in request.patterns:
            if not any(name in row.metrics for name in re.compile(pattern).groupindex for row in rows):
                self._warnings.append(f"--pattern '{pattern}' finds no number in any log")
        for warning in self._warnings:
            warn(warning)
        objectives = (best.of_settings(handle.settings(status)) for _, handle, status in self._jobs)
        self.sweep = Sweep(rows, request.sort, request.metrics, next(filter(None, objectives), None))
        self.groups = None
        if request.over:
            commands = {label: handle.job.tasks.get("argv") for label, handle, _ in self._jobs}
            self.groups = Groups(self.sweep.rows, request.over, self.sweep.metrics, self.sweep.goal, commands)

    def gpu_use(self) -> Usage | None:
        """Return how busy the GPUs were, in a report of one job."""
        if self._activity:
            return self._activity.usage
        (_, handle, status), *others = self._jobs
        return None if others else samples.assess(handle, status)

    def conclusions(self) -> list[str]:
        """Return the sentences that name the best task or setting, and say what it was judged by."""
        goal, ranking = self.sweep.goal, self.sweep.best
        named = self.groups.describe_best() if self.groups else ranking and ranking.describe()
        if goal and not named and goal.chosen_by != "name" and len(self.sweep.rows) > 1:
            others = ", ".join(name for name in self.sweep.by_interest()[:_NAMES_SHOWN] if name != goal.metric)
            is_reported = goal.metric in self.sweep.metrics
            hint = f". Tasks report {others}; choose one with --sort" if others and not is_reported else ""
            return [f"No task has succeeded with a finite {goal.metric}, so none is best{hint}"]
        lines = [named] if named else []
        if named and ranking and ranking.lacking:
            lines.insert(
                0, f"{formatting.count(ranking.lacking, 'task')} succeeded without reporting {ranking.goal.metric}"
            )
        if self.groups and (passed_over := self.groups.describe_passed_over(self._jobs[0][1].record.id)):
            lines.insert(0, passed_over)
        if self.groups and self.groups.by_job:
            lines.insert(0, "The jobs are kept apart, since they run different commands or share a task")
        return lines

    def to_json(self) -> Json:
        chosen = set(self.sweep.metrics)
        rows = self.sweep.rows
        if self._request.metrics:
            rows = [row._replace(metrics={n: v for n, v in row.metrics.items() if n in chosen}) for row in rows]
        statuses = [status.to_json() for _, _, status in self._jobs]
        use = self.gpu_use()
        found = {**(statuses[0] if len(statuses) == 1 else {"jobs": statuses}), "gpu_use": use and use.to_json()}
        if self.groups:
            found.update(best=self.groups.best_as_json(), groups=[group.to_json() for group in self.groups.ranked])
        else:
            found.update(best=self.sweep.best and self.sweep.best.to_json())
        return {**found, "task_list": [row.to_json() for row in rows]}

    def page(self) -> Html:
        """Return the HTML page. That of several jobs has only their results."""
        drawn, metrics = results_page.drawn_rows(self.sweep), results_page.drawn_metrics(self.sweep)
        histories = {}
        for label, handle, status in self._jobs:
            own = [row for row in drawn if row.job == label]
            histories.update(collect.curves(handle, status, own, metrics, self._reading))
        results = results_page.Results(self.sweep, self.groups, histories, self.conclusions(), self._warnings)
        if len(self._jobs) > 1:
            return results_page.render([status.record for _, _, status in self._jobs], results)
        _, handle, status = self._jobs[0]
        self._activity = collect.activity(handle, status)
        return job_page.render(self._activity, results)


def _spelt_alike(rows: list[Row]) -> list[Row]:
    """Return the rows with each metric under the name that the first job gives it, as `val_loss` for `Val Loss`."""
    first: dict[str, str] = {}

    def name_in(row: Row, name: str) -> str:
        usual = first.setdefault(names.spelling(name), name)
        return name if usual in row.metrics else usual

    return [row._replace(metrics={name_in(row, name): value for name, value in row.metrics.items()}) for row in rows]
