"""These functions choose the metric that a sweep is judged by, and rank its tasks by it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...remote.jobdir.spec import Settings
from ...remote.metrics import names
from ...remote.system.files import Json, json_number
from . import html
from .rows import Row


class Goal(NamedTuple):
    """A goal is a metric, and which way is better."""

    metric: str
    is_highest: bool
    chosen_by: str  # "sort", "minimize", "maximize" or "name".

    @property
    def title(self) -> str:
        return f"{'highest' if self.is_highest else 'lowest'} {self.metric}"

    def to_json(self) -> Json:
        return {"metric": self.metric, "goal": "highest" if self.is_highest else "lowest", "chosen_by": self.chosen_by}


class Best(NamedTuple):
    """`Best` ranks a sweep's tasks by a goal."""

    goal: Goal
    rows: list[Row]  # Those that succeeded with a finite value, best first.
    lacking: int = 0  # How many succeeded without that metric.

    @property
    def value(self) -> float:
        return self.rows[0].metrics[self.goal.metric]

    def describe(self) -> str:
        return f"Best, with the {self.goal.title} ({html.number(self.value)}): {self.rows[0].label}"

    def to_json(self) -> Json:
        row = self.rows[0]
        place = {"job": row.job} if row.job else {}
        found = {"value": json_number(self.value), "task": row.status.task, "parameters": row.parameters}
        return {**self.goal.to_json(), **found, **place}


def of_settings(settings: Settings) -> Goal | None:
    """Return the goal that --minimize or --maximize has set."""
    if not settings.objective:
        return None
    return Goal(settings.objective, bool(settings.maximize), "maximize" if settings.maximize else "minimize")


def resolve(wanted: str, known: Iterable[str]) -> str | None:
    """Return the known name that is the wanted one, or else the first that differs only in its spelling."""
    alike = [name for name in known if names.spelling(name) == names.spelling(wanted)]
    return wanted if wanted in alike else next(iter(alike), None)


def guess(rows: Sequence[Row], candidates: Iterable[str]) -> Goal | None:
    """Return a goal whose name tells which way is better: one that all tasks report, and validation's if possible."""
    judged = [row for row in rows if row.has_succeeded and row.metrics] or rows
    counts = Counter(name for row in judged for name in row.metrics if name not in row.aliases)

    def unlikeliness(name: str) -> tuple[int, ...]:
        values = {row.metrics[name] for row in rows if name in row.metrics}
        is_setting = len(values) == 1 and counts[name] > 1
        has_no_number = not any(map(math.isfinite, values))
        kind = (names.split_of(name), names.is_of_the_past(name), names.is_part(name))
        return has_no_number, is_setting, -counts[name], *kind

    metric = min(
        (name for name in candidates if counts[name] and names.is_result(name)), key=unlikeliness, default=None
    )
    return None if metric is None else Goal(metric, bool(names.is_higher_better(metric)), "name")


def rank(rows: Sequence[Row], goal: Goal) -> Best | None:
    """Rank the tasks that have succeeded, or return None if none has a finite value."""
    succeeded = [row for row in rows if row.has_succeeded]
    finite = [row for row in succeeded if math.isfinite(row.metrics.get(goal.metric, math.nan))]
    finite.sort(key=lambda row: row.metrics[goal.metric], reverse=goal.is_highest)
    return Best(goal, finite, sum(goal.metric not in row.metrics for row in succeeded)) if finite else None
