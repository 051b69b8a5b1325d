"""A `Sweep` is a sweep's results as a table: its columns, its order, and its best task."""

import fnmatch
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from ...model.spelling import suggestion
from ...remote.metrics import names
from ...remote.system.errors import GpuhopError
from . import best
from .best import Goal
from .rows import Row

Value = str | float | None

_EXTREME = re.compile(r"-?((min|max):(.+))")
_NAMES_LISTED = 30


class Column(NamedTuple):
    """A `Column` is a heading, and a function that gets the column's value from a row."""

    name: str  # Unique among the columns.
    kind: str  # "own", "parameter" or "metric".
    key: str
    value: Callable[[Row], Value]


def extremes_in(sort: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Return "min" or "max", and the metric, for each key of --sort such as `min:val_loss`."""
    matches = filter(None, map(_EXTREME.fullmatch, sort))
    return {match[1]: (match[2], match[3]) for match in matches}


class Sweep:
    """A `Sweep` holds the sorted rows of a report, the metrics to show, and the ranking of its tasks."""

    def __init__(
        self, rows: list[Row], sort: Sequence[str] = (), patterns: Sequence[str] = (), objective: Goal | None = None
    ) -> None:
        """Sort the rows by the columns in `sort`, and select the metrics that match the globs in `patterns`.

        A `-` before a name in `sort` reverses the order. `objective` is that of --minimize or --maximize.
        """
        self.rows = rows
        self._counts = Counter(name for row in rows for name in row.metrics)
        some = {name: value for row in rows for name, value in row.metrics.items()}
        self._constants = some.keys() - {n for row in rows for n, value in row.metrics.items() if value != some[n]}
        self._columns = self._make_columns()
        keys = [self._find(sort_key) for sort_key in sort]
        for column, is_reversed in reversed(keys):
            self.rows = _sorted(self.rows, column, is_reversed)
        self.is_sorted = bool(keys)
        sorted_by = {column.key: is_reversed for column, is_reversed in keys if column.kind == "metric"}
        if objective:
            objective = objective._replace(metric=best.resolve(objective.metric, self._counts) or objective.metric)
        self._key_metrics = [*sorted_by, *([objective.metric] if objective else [])]
        self.metrics = self._choose(patterns, self._key_metrics)
        self.goal = self._goal(sorted_by, objective)
        self.best = best.rank(self.rows, self.goal) if self.goal and len(rows) > 1 else None
        if self.goal:
            self._key_metrics.append(self.goal.metric)

    def columns(self, metrics: Iterable[str]) -> list[Column]:
        """Return the columns to show, with only those metrics."""
        shown = set(metrics)
        return [column for column in self._columns if column.kind != "metric" or column.key in shown]

    def by_interest(self, with_repeats: bool = False) -> list[str]:
        """Return the metrics, the most interesting first. A repeat has the same values as one with a longer name.

        Programs print settings before results, so among metrics that are otherwise alike the later ones come first.
        """

        def dullness(name: str) -> tuple[int, ...]:
            is_main_result = names.is_result(name) and not names.is_part(name)
            kind = (not is_main_result, not names.counter_kind(name), not names.is_result(name))
            return name not in self._key_metrics, name in self._constants, *kind, -self._counts[name]

        repeats = set() if with_repeats else self._repeats()
        return sorted((name for name in reversed(self.metrics) if name not in repeats), key=dullness)

    def _repeats(self) -> set[str]:
        """Return the metrics such as `loss` that, in every row, only repeat one such as `Test loss`."""
        found = set()
        for longer in (name for name in self.metrics if " " in name):
            for name in {longer.partition(" ")[2], names.short_form(longer) or ""}:
                if name in self._counts and name not in self._key_metrics and self._is_same(name, longer):
                    found.add(name)
        return found

    def _is_same(self, one: str, other: str) -> bool:
        return all(repr(row.metrics[one]) == repr(row.metrics.get(other)) for row in self.rows if one in row.metrics)

    def _make_columns(self) -> list[Column]:
        parameters = list(dict.fromkeys(name for row in self.rows for name in row.parameters))
        own: dict[str, Callable[[Row], Value]] = {"job": lambda row: row.job} if self.rows[0].job else {}
        own["task"] = lambda row: row.status.task
        own["state"] = lambda row: row.status.state
        own["seconds"] = lambda row: row.status.seconds
        has_lines = not all(row.parameters for row in self.rows if row.status.attempts) or not parameters
        last: dict[str, Callable[[Row], Value]] = {"command": lambda row: row.command} if has_lines else {}
        taken = {*own, *last}

        def column(kind: str, key: str) -> Column:
            name = key
            while name in taken:
                name += f" ({kind})"
            taken.add(name)
            return Column(name, kind, key, lambda row: (row.metrics if kind == "metric" else row.parameters).get(key))

        echoes = {name for name in parameters if self._is_echo(name)}
        return [
            *(Column(name, "own", name, value) for name, value in own.items()),
            *[column("parameter", name) for name in parameters],
            *[column("metric", name) for name in self._counts if name not in echoes],
            *(Column(name, "own", name, value) for name, value in last.items()),
        ]

    def _is_echo(self, name: str) -> bool:
        """Tell whether the metric of this name only repeats the parameter of the same name."""
        return all(row.metrics[name] == number(row.parameters.get(name)) for row in self.rows if name in row.metrics)

    def _find(self, sort_key: str) -> tuple[Column, bool]:
        """Return the column that a `--sort` key names, and whether its order is reversed."""
        named = {column.name: column for column in self._columns}
        named.setdefault("time", named["seconds"])
        is_reversed = sort_key.startswith("-") and sort_key not in named
        wanted = sort_key[1:] if is_reversed else sort_key
        name = best.resolve(wanted, named)
        if name is None:
            wanted = next((metric for _, metric in extremes_in([wanted]).values()), wanted)
            raise GpuhopError(f"--sort: there is no column '{wanted}'.{suggestion(wanted, named)} {_listed(named)}")
        return named[name], is_reversed != name.startswith("max:")

    def _choose(self, patterns: Sequence[str], needed: list[str]) -> list[str]:
        """Return the metrics that match a pattern or are `needed`, or all of them if there are no patterns."""
        known = [column.key for column in self._columns if column.kind == "metric"]
        chosen = set(needed if patterns else known)
        for pattern in patterns:
            matches = [name for name in known if name == pattern or fnmatch.fnmatchcase(name, pattern)]
            matches = matches or [name for name in known if fnmatch.fnmatchcase(name.lower(), pattern.lower())]
            if not matches:
                raise GpuhopError(f"--metric: none matches '{pattern}'.{suggestion(pattern, known)} {_listed(known)}")
            chosen.update(matches)
        return [name for name in known if name in chosen]

    def _goal(self, sorted_by: dict[str, bool], objective: Goal | None) -> Goal | None:
        """Return the first metric that the user sorts by, or else the objective, or else a likely one."""
        if not sorted_by:
            return objective or best.guess(self.rows, self.metrics)
        metric, is_highest = next(iter(sorted_by.items()))
        if extremes_in([metric]):
            is_highest = metric.startswith("max:")
        elif objective and objective.metric == metric:
            is_highest = objective.is_highest
        elif names.is_result(metric):
            is_highest = bool(names.is_higher_better(metric))
        return Goal(metric, is_highest, "sort")


def number(value: Value) -> float | None:
    """Return the value as a float, or None if it is not a number."""
    try:
        return None if value is None else float(value)
    except ValueError:
        return None


def _sorted(rows: list[Row], column: Column, is_reversed: bool) -> list[Row]:
    """Sort rows by a column. Numbers come first, then text, NaN and blanks, in either direction."""
    numbers: list[tuple[float, Row]] = []
    texts: list[tuple[str, Row]] = []
    nans: list[Row] = []
    blanks: list[Row] = []
    for row in rows:
        value = column.value(row)
        figure = number(value)
        if value is None:
            blanks.append(row)
        elif figure is None:
            texts.append((str(value), row))
        elif math.isnan(figure):
            nans.append(row)
        else:
            numbers.append((figure, row))
    numbers.sort(key=itemgetter(0), reverse=is_reversed)
    texts.sort(key=itemgetter(0), reverse=is_reversed)
    return [row for _, row in numbers] + [row for _, row in texts] + nans + blanks


def _listed(valid: Iterable[str]) -> str:
    """Return a sentence that lists the valid names, for an error message."""
    shown = [repr(name)[1:-1] for name in valid]
    more = ", ..." if len(shown) > _NAMES_LISTED else ""
    return f"There are: {', '.join(shown[:_NAMES_LISTED])}{more}" if shown else "No task has reported a metric"
