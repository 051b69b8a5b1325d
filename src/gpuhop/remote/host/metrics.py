"""These endpoints read tasks' metrics where their files are, in bounded time and memory."""

import math
import os
import time
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from ..jobdir import paths
from ..metrics import logger_files, names
from ..metrics.curve import Curve
from ..metrics.divergence import LossCheck
from ..metrics.log import Log
from ..metrics.logger_files import File, LoggerFiles
from ..metrics.names import Pair, Pairs
from ..system import wire

_MAX_METRICS = 500
_MAX_POINTS = 200
_LOG = "log"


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


class LastValues(NamedTuple):
    """These are the last values of one task's metrics."""

    metrics: Dict[str, float]
    aliases: List[str]  # The short forms among them, which only repeat a longer name's value.
    is_partial: bool  # Whether only parts of its log were read.
    fault: Optional[str]  # Why one of its files could not be read.
    bad_loss: Optional[Pair]  # A loss that is no longer finite.
    quiet_seconds: Optional[float]  # For a task that runs: since it last printed.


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


@wire.endpoint
def last_values(folder: str, attempts: Sequence[Attempt], query: Query) -> Iterator[LastValues]:
    """Yield the metrics of each of these attempts. A logger's file outranks the log."""
    for attempt in attempts:
        sources = _Sources(folder, attempt, query)
        last = _last_values(sources)
        aliases = _short_forms(last)
        bad_loss = _bad_loss(_Sources(folder, attempt, query)) if _has_bad_loss(last) else None
        quiet = None if attempt.has_ended else sources.quiet_seconds()
        yield LastValues({**last, **aliases}, list(aliases), sources.is_partial, sources.fault, bad_loss, quiet)


@wire.endpoint
def histories(
    folder: str, attempts: Sequence[Attempt], wanted: List[str], query: Query, with_points: bool
) -> Iterator[Dict[str, History]]:
    """Yield the history of each wanted metric that a task has, with what it kept from its earlier attempts."""
    for attempt in attempts:
        curves: Dict[str, Dict[str, Curve]] = {}  # By the kind of their source, since a script may log to several.
        for kind, path, pairs in _Sources(folder, attempt, query).records(with_earlier_attempts=True):
            if kind not in curves:
                curves[kind] = {name: Curve(name) for name in wanted}
            for curve in curves[kind].values():
                curve.add(pairs, path)
        found = {name: [each[name] for each in curves.values() if each[name].values] for name in wanted}
        yield {name: _history(each, with_points) for name, each in found.items() if each}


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

    def records(self, with_earlier_attempts: bool) -> Iterator[Tuple[str, str, Pairs]]:
        """Yield the kind, the path and the metrics of each line or record. Later ones outrank earlier ones."""
        attempt = self._attempt
        found = [file for file in self._files.find() if self._is_wanted(file)]
        stale = [file for file in found if file.modified < attempt.began and file.kind != "metrics"]
        yield from self._of_files(stale)
        for number in range(attempt.number) if with_earlier_attempts else ():
            yield from self._of_log(f"{self._folder}/{paths.task_log(attempt.task, number)}", True, is_for_curves=True)
        yield from self._of_log(self._log, attempt.has_ended, with_earlier_attempts)
        yield from self._of_files([file for file in found if file not in stale])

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

    def _of_log(self, path: str, has_ended: bool, is_for_curves: bool) -> Iterator[Tuple[str, str, Pairs]]:
        log = Log(path, self._query.patterns)
        try:
            for pairs in log.read_all(self._query.most_bytes, has_ended, tail_share=0.05 if is_for_curves else 0.75):
                yield _LOG, path, pairs
        except OSError as error:
            self.fault = f"{path}: {error.strerror}"
        self.is_partial = self.is_partial or log.is_partial

    def _of_files(self, found: List[File]) -> Iterator[Tuple[str, str, Pairs]]:
        for file in found:
            for pairs in self._files.records(file, self._attempt.has_ended):
                yield file.kind, file.path, pairs
        self.fault = self._files.fault or self.fault


def _last_values(sources: _Sources) -> Dict[str, float]:
    """Return the last value of each metric. Of too many names, those that were reported last are kept."""
    older: Dict[str, float] = {}
    newer: Dict[str, float] = {}
    for _, _, pairs in sources.records(with_earlier_attempts=False):
        newer.update(pairs)
        if len(newer) > _MAX_METRICS:
            older, newer = newer, {}
    kept = (
        [name for name in older if name not in newer][len(newer) - _MAX_METRICS :] if len(newer) < _MAX_METRICS else []
    )
    return {**{name: older[name] for name in kept}, **newer}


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
    for _, _, pairs in sources.records(with_earlier_attempts=False):
        check.add(pairs)
    return check.fault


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
