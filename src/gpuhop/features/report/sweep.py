"""A `Sweep` is a sweep's results as a table: its columns, its order, and its best task."""

import fnmatch
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from ...model.spelling import suggestion
from ...remote.jobdir.journal import TaskStatus
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json

Value = str | float | None

_LOWER_IS_BETTER = {
    "loss",
    "err",
    "error",
    "ppl",
    "perplexity",
    "mse",
    "rmse",
    "mae",
    "nll",
    "wer",
    "cer",
    "fid",
    "bpb",
}
_HIGHER_IS_BETTER = {"acc", "accuracy", "f1", "auc", "auroc", "map", "iou", "miou", "dice", "bleu", "rouge", "psnr"}
_HIGHER_IS_BETTER |= {"ssim", "reward", "return", "score", "precision", "recall", "top", "r2"}
_NO_RESULT = {"scale", "weight", "coef", "std", "time", "p", "k", "steps", "every", "interval"}  # As in loss_scale.
_SPLIT_ORDER = {"val": 0, "valid": 0, "validation": 0, "eval": 0, "dev": 0, "test": 1, "train": 3, "training": 3}
_NAMES_LISTED = 30


class Row(NamedTuple):
    """A `Row` is one task, with the last value of each of its metrics."""

    status: TaskStatus
    parameters: dict[str, str]
    command: str
    metrics: dict[str, float]

    def to_json(self) -> Json:
        """Return the row as JSON. NaN and infinity become strings, since JSON has neither."""
        fields = {name: value for name, value in self.status._asdict().items() if name != "place"}
        metrics = {name: exact(value) for name, value in self.metrics.items()}
        return {
            **fields,
            "gpus": self.status.gpus,
            "parameters": self.parameters,
            "command": self.command,
            "metrics": metrics,
        }


class Column(NamedTuple):
    """A `Column` is a heading, and a function that gets the column's value from a row."""

    name: str  # Unique among the columns.
    kind: str  # "own", "parameter" or "metric".
    key: str
    value: Callable[[Row], Value]


class Best(NamedTuple):
    """`Best` ranks a sweep's tasks by one metric."""

    metric: str
    is_highest: bool
    rows: list[Row]  # Those that succeeded with a finite value, best first.

    @property
    def title(self) -> str:
        return f"{'highest' if self.is_highest else 'lowest'} {self.metric}"

    def to_json(self) -> Json:
        row = self.rows[0]
        found = {"metric": self.metric, "goal": "highest" if self.is_highest else "lowest"}
        return {
            **found,
            "value": exact(row.metrics[self.metric]),
            "task": row.status.task,
            "parameters": row.parameters,
        }


class Sweep:
    """A `Sweep` holds the sorted rows of a job, the metrics to show, and the ranking of its tasks."""

    def __init__(self, rows: list[Row], sort: Sequence[str] = (), patterns: Sequence[str] = ()) -> None:
        """Sort the rows by the columns in `sort`, and select the metrics that match the globs in `patterns`.

        A `-` before a name in `sort` reverses the order.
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
        self.metrics = self._choose(patterns, list(sorted_by))
        self.best = self._find_best(sorted_by)
        self._key_metrics = list(sorted_by)
        if self.best:
            self._key_metrics.append(self.best.metric)

    def columns(self, most_metrics: int) -> list[Column]:
        """Return the columns to show, with only the `most_metrics` most interesting metrics."""
        shown = set(self.by_interest()[:most_metrics])
        return [column for column in self._columns if column.kind != "metric" or column.key in shown]

    def by_interest(self) -> list[str]:
        """Return the metrics, the most interesting first.

        Programs print settings before results, so among metrics that are otherwise alike the later ones come first.
        """
        latest_first = self.metrics[::-1]
        return sorted(
            latest_first,
            key=lambda n: (n not in self._key_metrics, n in self._constants, _is_highest(n) is None, -self._counts[n]),
        )

    def _make_columns(self) -> list[Column]:
        parameters = list(self.rows[0].parameters) if self.rows else []
        own: dict[str, Callable[[Row], Value]] = {
            "task": lambda row: row.status.task,
            "state": lambda row: row.status.state,
            "seconds": lambda row: row.status.seconds,
        }
        last: dict[str, Callable[[Row], Value]] = {} if parameters else {"command": lambda row: row.command}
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
        return all(row.metrics[name] == number(row.parameters[name]) for row in self.rows if name in row.metrics)

    def _find(self, sort_key: str) -> tuple[Column, bool]:
        """Return the column that a `--sort` key names, and whether its order is reversed."""
        named = {column.name: column for column in self._columns}
        named.setdefault("time", named["seconds"])
        is_reversed = sort_key.startswith("-") and sort_key not in named
        name = sort_key[1:] if is_reversed else sort_key
        alike = [name] if name in named else [each for each in named if each.lower() == name.lower()]
        if len(alike) != 1:
            raise GpuhopError(f"--sort: there is no column '{name}'.{suggestion(name, named)} {_listed(named)}")
        return named[alike[0]], is_reversed

    def _choose(self, patterns: Sequence[str], needed: list[str]) -> list[str]:
        """Return the metrics that match a pattern or are `needed`, or all of them if there are no patterns."""
        names = [column.key for column in self._columns if column.kind == "metric"]
        chosen = set(needed if patterns else names)
        for pattern in patterns:
            if not (matches := [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]):
                raise GpuhopError(f"--metric: none matches '{pattern}'.{suggestion(pattern, names)} {_listed(names)}")
            chosen.update(matches)
        return [name for name in names if name in chosen]

    def _find_best(self, sorted_by: dict[str, bool]) -> Best | None:
        """Rank the tasks by the metric that the user sorts by, or else by one whose name tells which way is better."""
        directional = (name for name in self.metrics if _is_highest(name) is not None)
        likeliest = sorted(
            directional, key=lambda name: (name in self._constants, _split_order(name), -self._counts[name])
        )
        candidates = list(sorted_by)[:1] if sorted_by else likeliest
        for metric in candidates:
            known = _is_highest(metric)
            is_highest = sorted_by[metric] if known is None else known
            rows = [
                row
                for row in self.rows
                if row.status.state == "succeeded" and math.isfinite(row.metrics.get(metric, math.nan))
            ]
            if rows and len(self.rows) > 1:
                return Best(metric, is_highest, sorted(rows, key=lambda row: row.metrics[metric], reverse=is_highest))
        return None


def number(value: Value) -> float | None:
    """Return the value as a float, or None if it is not a number."""
    try:
        return None if value is None else float(value)
    except ValueError:
        return None


def exact(value: float) -> float | str:
    """Prepare a number for JSON or CSV: a whole one becomes an integer, and NaN or infinity a string."""
    if not math.isfinite(value):
        return str(value)
    return int(value) if abs(value) < 2**53 and value == int(value) else value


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


def _words(name: str) -> list[str]:
    """Split a metric's name, in snake case or camel case, into lower-case words."""
    return re.findall(r"f1|r2|[a-z]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


def _is_highest(name: str) -> bool | None:
    """Guess from a metric's name whether higher is better, or return None if the name does not tell."""
    words = set(_words(name))
    if words & _NO_RESULT:
        return None
    if words & _LOWER_IS_BETTER:
        return False
    if words & _HIGHER_IS_BETTER:
        return True
    return None


def _split_order(name: str) -> int:
    """Return the sort order of a metric's data split. Validation is first, since parameters are chosen by it."""
    return min((_SPLIT_ORDER[word] for word in _words(name) if word in _SPLIT_ORDER), default=2)


def _listed(names: Iterable[str]) -> str:
    """Return a sentence that lists the valid names, for an error message."""
    shown = [repr(name)[1:-1] for name in names]
    more = ", ..." if len(shown) > _NAMES_LISTED else ""
    return f"There are: {', '.join(shown[:_NAMES_LISTED])}{more}" if shown else "No task has reported a metric"
