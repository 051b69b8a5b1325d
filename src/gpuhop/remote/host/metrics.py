"""This endpoint reads tasks' metrics where their files are, in bounded time and memory."""

import math
import os
import time
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence

from ..jobdir import paths
from ..metrics import logger_files, names
from ..metrics.curve import Curve
from ..metrics.divergence import LossCheck
from ..metrics.log import Log
from ..metrics.logger_files import LOG, File, LoggerFiles
from ..metrics.names import Pair, Pairs
from ..system import wire

_MAX_METRICS = 500
_MAX_POINTS = 200


class Attempt(NamedTuple):
    """This is the last attempt of a task."""

    task: int
    number: int
    has_ended: bool = True
    began: float = 0.0  # If there were earlier ones, whose files may still be there.


class Query(NamedTuple):
    """A query says how to read each task."""

    most_bytes: Optional[int] = None  # Of a log.
    patterns: Sequence[str] = ()
    job_began: float = 0.0  # For a job that is --from another, whose older files are not its own.
    largest_file: Optional[int] = None  # A logger's file that is larger is left out.
    curves: Sequence[str] = ()  # The metrics whose histories are wanted.
    with_points: bool = False


class Point(NamedTuple):
    """A point is one report of a metric. A counter that is not known is NaN."""

    report: int  # From 1.
    epoch: float
    step: float
    value: float


class History(NamedTuple):
    """A history sums up all the reports of one metric."""

    lowest: float
    highest: float
    counter: Optional[str]  # "step" or "epoch", if that orders the points.
    points: List[Point]  # Evenly thinned, with the last one.


class TaskMetrics(NamedTuple):
    """These are the last values of one task's metrics, and the histories that were asked for."""

    metrics: Dict[str, float]
    aliases: List[str]  # The short forms among them, which only repeat a longer name's value.
    is_partial: bool  # Whether only parts of its log were read.
    fault: Optional[str]  # Why one of its files could not be read.
    bad_loss: Optional[Pair]  # A loss that is no longer finite.
    quiet_seconds: Optional[float]  # For a task that runs: since it last printed.
    histories: Dict[str, History]  # With what it has kept from its earlier attempts.


@wire.endpoint
def read(folder: str, attempts: Sequence[Attempt], query: Query) -> Iterator[TaskMetrics]:
    """Yield the metrics of each of these attempts. A logger's file outranks the log."""
    for attempt in attempts:
        sources, last = _Sources(folder, attempt, query), _LastValues()
        curves: Dict[str, List[Curve]] = {}  # By the kind of their source, since a script may log to several.
        for source in sources.all():
            if source.kind not in curves:
                curves[source.kind] = [Curve(name) for name in query.curves]
            for pairs in source.records:
                if not source.is_earlier:
                    last.add(pairs)
                for curve in curves[source.kind]:
                    curve.add(pairs, source.path)
        values = last.values()
        aliases = _short_forms(values)
        yield TaskMetrics(
            metrics={**values, **aliases},
            aliases=list(aliases),
            is_partial=sources.is_partial,
            fault=sources.fault,
            bad_loss=_bad_loss(_Sources(folder, attempt, query._replace(curves=()))) if _has_bad_loss(values) else None,
            quiet_seconds=None if attempt.has_ended else sources.quiet_seconds(),
            histories=_histories(list(curves.values()), query),
        )


class _Source(NamedTuple):
    """A source is one log or one logger's file."""

    kind: str
    path: str
    records: Iterator[Pairs]
    is_earlier: bool = False  # Whether it is the log of an earlier attempt.


class _Sources:
    """These are the log and the logger files of one attempt."""

    def __init__(self, folder: str, attempt: Attempt, query: Query) -> None:
        self._folder = folder
        self._attempt = attempt
        self._query = query
        self._log = f"{folder}/{paths.task_log(attempt.task, attempt.number)}"
        self._files = LoggerFiles(f"{folder}/{paths.OUT}/{attempt.task}")
        self.is_partial = False
        self.fault: Optional[str] = None

    def all(self) -> Iterator[_Source]:
        """Yield the sources. Later ones outrank earlier ones."""
        attempt = self._attempt
        found = [file for file in self._files.find() if self._is_wanted(file)]
        stale = [file for file in found if file.modified < attempt.began and file.kind != "metrics"]
        yield from map(self._of_file, stale)
        for number in range(attempt.number) if self._query.curves else ():
            path = f"{self._folder}/{paths.task_log(attempt.task, number)}"
            yield _Source(LOG, path, self._read_log(path, has_ended=True), is_earlier=True)
        yield _Source(LOG, self._log, self._read_log(self._log, attempt.has_ended))
        yield from (self._of_file(file) for file in found if file not in stale)
        self.fault = self._files.fault or self.fault

    def quiet_seconds(self) -> Optional[float]:
        """Return how long ago the task last printed, or wrote to its output folder."""
        if not os.path.exists(self._log):
            return None
        written = logger_files.last_written(f"{self._folder}/{paths.OUT}/{self._attempt.task}")
        return max(time.time() - max(os.path.getmtime(self._log), written), 0.0)

    def _is_wanted(self, file: File) -> bool:
        if self._query.largest_file is not None and file.size > self._query.largest_file:
            return False
        is_carried_over = self._attempt.number == paths.CARRIED_OVER
        return is_carried_over or file.modified >= self._query.job_began or file.kind == "metrics"

    def _read_log(self, path: str, has_ended: bool) -> Iterator[Pairs]:
        log = Log(path, self._query.patterns)
        try:
            yield from log.read_all(self._query.most_bytes, has_ended, tail_share=0.05 if self._query.curves else 0.75)
        except OSError as error:
            self.fault = f"{path}: {error.strerror}"
        self.is_partial = self.is_partial or log.is_partial

    def _of_file(self, file: File) -> _Source:
        return _Source(file.kind, file.path, self._files.records(file, self._attempt.has_ended))


class _LastValues:
    """This keeps the last value of each metric. Of too many names, those that were reported last stay."""

    def __init__(self) -> None:
        self._older: Dict[str, float] = {}
        self._newer: Dict[str, float] = {}

    def add(self, pairs: Pairs) -> None:
        self._newer.update(pairs)
        if len(self._newer) >= _MAX_METRICS:
            self._older, self._newer = self._newer, {}

    def values(self) -> Dict[str, float]:
        older = [(name, value) for name, value in self._older.items() if name not in self._newer]
        return dict([*older, *self._newer.items()][-_MAX_METRICS:])


def _short_forms(last: Dict[str, float]) -> Dict[str, float]:
    """Return the value for each short form that cannot be taken for another metric of the same kind and split."""
    forms = {name: names.short_form(name) for name in last if " " in name}
    if not any(forms.values()):
        return {}
    found = {}
    for name, form in forms.items():
        if form:
            split, kind = names.split_of(form), names.words(form)[-1:]
            alike = [other for other in last if other != name and names.words(other)[-1:] == kind]
            if not any(split in (names.NO_SPLIT, names.split_of(other)) for other in alike) and form not in last:
                found[form] = last[name]
    return found


def _has_bad_loss(last: Dict[str, float]) -> bool:
    return any(not math.isfinite(value) and names.is_loss(name) for name, value in last.items())


def _bad_loss(sources: _Sources) -> Optional[Pair]:
    """Return the loss that has diverged, which takes its earlier values too."""
    check = LossCheck()
    for source in sources.all():
        for pairs in source.records:
            check.add(pairs)
    return check.fault


def _histories(by_source: List[List[Curve]], query: Query) -> Dict[str, History]:
    found = {name: [curves[at] for curves in by_source if curves[at].values] for at, name in enumerate(query.curves)}
    return {name: _history(curves, query.with_points) for name, curves in found.items() if curves}


def _history(curves: List[Curve], with_points: bool) -> History:
    """Sum up a metric's curves from several sources. The points are those of the longest."""
    numbers = [value for curve in curves for value in curve.values if math.isfinite(value)] or [math.nan]
    if not with_points:
        return History(min(numbers), max(numbers), None, [])
    curve = max(curves, key=lambda each: len(each.values))
    counters = (("step", curve.steps), ("epoch", curve.epochs))
    counter = next((name for name, counts in counters if _is_rising(counts)), None)
    stride = math.ceil(len(curve.values) / _MAX_POINTS)
    chosen = sorted({*range(0, len(curve.values), stride), len(curve.values) - 1})
    points = [Point(at + 1, curve.epochs[at], curve.steps[at], curve.values[at]) for at in chosen]
    return History(min(numbers), max(numbers), counter, points)


def _is_rising(counts: Sequence[float]) -> bool:
    """Tell whether a counter can be the axis of a curve. One that begins again with each epoch cannot."""
    known = [count for count in counts if not math.isnan(count)]  # A first validation may come before any epoch.
    is_known = len(known) >= max(len(counts) - 1, 1) and all(abs(count) < 1e18 for count in known)
    return is_known and all(before < after for before, after in zip(known, known[1:]))
