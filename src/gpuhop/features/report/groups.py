"""`--over` groups the tasks that differ only in a parameter such as the seed, and sums up each group."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...model.spelling import suggestion
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json, json_number
from . import html
from .best import Goal
from .rows import Row, describe


class Spread(NamedTuple):
    """This sums up one metric over a group's tasks that have succeeded."""

    mean: float
    std: float | None  # The sample standard deviation, which takes two values.
    size: int  # How many of them have it.

    def describe(self) -> str:
        return html.number(self.mean) + ("" if self.std is None else f" \u00b1 {self.std:.2g}")


class Group(NamedTuple):
    """A group is one setting of the other parameters."""

    parameters: dict[str, str]
    job: str  # Where the jobs of a report cannot be pooled.
    succeeded: list[Row]
    missing: list[Row]  # Its repeats that have not succeeded.
    metrics: dict[str, Spread]

    @property
    def label(self) -> str:
        return " ".join(filter(None, [describe(self.parameters), self.job and f"in job {self.job}"])) or "all tasks"

    @property
    def missing_states(self) -> Counter[str]:
        return Counter(row.status.state for row in self.missing)

    def describe_missing(self) -> str:
        return ", ".join(f"{count:,} {state}" for state, count in self.missing_states.items())

    def is_complete(self, metric: str) -> bool:
        """Tell whether each repeat has a result, apart from those that the user has withdrawn."""
        has_all = self.missing_states.keys() <= {"cancelled"}
        return has_all and metric in self.metrics and self.metrics[metric].size == len(self.succeeded)

    def to_json(self) -> Json:
        metrics = {
            name: {"mean": json_number(each.mean), "std": each.std and json_number(each.std), "count": each.size}
            for name, each in self.metrics.items()
        }
        found = {"parameters": self.parameters, "count": len(self.succeeded), "metrics": metrics}
        tasks = {"tasks": [row.status.task for row in self.succeeded], "missing": dict(self.missing_states)}
        return {**found, **tasks, **({"job": self.job} if self.job else {})}


class Groups:
    """This holds a sweep's settings, best first. One with a repeat that has not succeeded ranks below the others."""

    def __init__(
        self,
        rows: Sequence[Row],
        over: Sequence[str],
        metrics: Sequence[str],
        goal: Goal | None,
        commands: Mapping[str, object],
    ) -> None:
        """`commands` has what each job runs, by its id. Jobs that run the same, and repeat no result, are pooled."""
        self.parameters = _other_parameters(rows, over)
        self._over = over
        self._goal = goal
        results = Counter(tuple(sorted(row.parameters.items())) for row in rows if row.has_succeeded)
        distinct = {(row.job, *sorted(row.parameters.items())) for row in rows if row.has_succeeded}
        self.by_job = len(distinct) > len(results) or len(set(map(repr, commands.values()))) > 1
        members: dict[tuple[str | None, ...], list[Row]] = {}
        for row in rows:
            key = (row.job if self.by_job else "", *map(row.parameters.get, self.parameters))
            members.setdefault(key, []).append(row)
        self.ranked = sorted((self._group(each, metrics) for each in members.values()), key=self._rank)

    @property
    def best(self) -> Group | None:
        first = self.ranked[0] if self.ranked else None
        return first if first and math.isfinite(self._mean(first)) else None

    def describe_best(self) -> str | None:
        if not (self.best and self._goal):
            return None
        spread = self.best.metrics[self._goal.metric]
        order = "highest" if self._goal.is_highest else "lowest"
        how = f"{spread.describe()}, over {formatting.count(spread.size, 'task')}"
        caveat = "" if self.best.is_complete(self._goal.metric) else ". No setting has a result for every repeat"
        return f"Best, with the {order} mean {self._goal.metric} ({how}): {self.best.label}{caveat}"

    def describe_passed_over(self, job_id: str) -> str | None:
        """Return a sentence about the setting with the best mean, if it ranks lower for its missing repeats.

        `job_id` is for a report of one job, whose rows do not name it.
        """
        if not (self.best and self._goal):
            return None
        choose = max if self._goal.is_highest else min
        group = choose((each for each in self.ranked if math.isfinite(self._mean(each))), key=self._mean)
        if group is self.best:
            return None
        lacks = group.describe_missing() or f"tasks without {self._goal.metric}"
        text = f"{group.label} has a better mean ({html.number(self._mean(group))}), but ranks lower, with {lacks}"
        pruned = [row for row in group.missing if row.status.state == "pruned" and row.job == group.missing[0].job]
        tasks = "".join(f" --task {row.status.task}" for row in pruned)
        return f"{text}. To complete it: gpuhop resume {pruned[0].job or job_id}{tasks}" if pruned else text

    def best_as_json(self) -> Json | None:
        """Return the best setting, with the keys of the best task. `task` is the best of that setting."""
        if not (self.best and self._goal):
            return None
        metric, choose = self._goal.metric, max if self._goal.is_highest else min
        row = choose((row for row in self.best.succeeded if metric in row.metrics), key=lambda row: row.metrics[metric])
        found = {
            "value": json_number(self._mean(self.best)),
            "task": row.status.task,
            "parameters": self.best.parameters,
        }
        return {**self._goal.to_json(), **found, **({"job": row.job} if row.job else {})}

    def _group(self, rows: list[Row], metrics: Sequence[str]) -> Group:
        succeeded = [row for row in rows if row.has_succeeded]
        # A repeat that has failed in one job may have succeeded in another.
        covered = {tuple(map(row.parameters.get, self._over)) for row in succeeded}
        missing = [row for row in rows if tuple(map(row.parameters.get, self._over)) not in covered]
        values = {name: [row.metrics[name] for row in succeeded if name in row.metrics] for name in metrics}
        return Group(
            {name: rows[0].parameters[name] for name in self.parameters if name in rows[0].parameters},
            rows[0].job if self.by_job else "",
            succeeded,
            missing,
            {name: _spread(found) for name, found in values.items() if found},
        )

    def _mean(self, group: Group) -> float:
        spread = group.metrics.get(self._goal.metric) if self._goal else None
        return spread.mean if spread else math.nan

    def _rank(self, group: Group) -> tuple[bool, bool, float]:
        mean = self._mean(group)
        if self._goal is None or not math.isfinite(mean):
            return True, not group.succeeded, float(bool(group.missing))
        return False, not group.is_complete(self._goal.metric), -mean if self._goal.is_highest else mean


def _other_parameters(rows: Sequence[Row], over: Sequence[str]) -> list[str]:
    known = list(dict.fromkeys(name for row in rows for name in row.parameters))
    for name in over:
        if name not in known:
            there_are = f"There are: {', '.join(known)}" if known else "Its tasks have none"
            raise GpuhopError(f"--over: there is no parameter '{name}'.{suggestion(name, known)} {there_are}")
    return [name for name in known if name not in over]


def _spread(values: list[float]) -> Spread:
    if not all(map(math.isfinite, values)):
        return Spread(sum(values), None, len(values))
    if len(set(values)) == 1:  # So that rounding does not give a constant a deviation.
        return Spread(values[0], 0.0 if len(values) > 1 else None, len(values))
    mean = math.fsum(value / len(values) for value in values)
    return Spread(mean, math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1), len(values))
