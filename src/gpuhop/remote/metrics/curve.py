"""A `Curve` collects the reports of one metric, across the attempts of a task."""

import math
from array import array
from typing import Optional

from . import names
from .names import Pairs


class Curve:
    """A curve has the metric's values, each with the last epoch and step that were reported before it, or NaN.

    A task that starts again goes back either to a checkpoint or to its beginning. The counters tell which, and the
    reports that it repeats are dropped.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._spelling = names.spelling(name)
        self._found_as: Optional[str] = None
        self._origin: Optional[str] = None  # The file of the last report.
        self._counters = {"epoch": math.nan, "step": math.nan}
        self._counters_origin: Optional[str] = None
        self.values = array("d")
        self.epochs = array("d")
        self.steps = array("d")

    def restart(self) -> None:
        """Take the next report for the first of a new attempt, even if it is in the same file."""
        self._origin = self._counters_origin = None

    def add(self, pairs: Pairs, origin: str) -> bool:
        """Take in a line or a record of the file `origin`, and tell whether it reports the metric."""
        if origin != self._counters_origin:
            self._counters, self._counters_origin = dict.fromkeys(self._counters, math.nan), origin
        found = []
        for name, value in pairs:
            kind = names.counter_kind(name)
            if kind:
                self._counters[kind] = value
            if names.spelling(name) == self._spelling and self._accepts(name):
                found.append((name, value))
        if not found:
            return False
        if origin != self._origin:
            self._origin = origin
            self._drop_repeated()
        self.values.append(found[-1][1])
        self.epochs.append(self._counters["epoch"])
        self.steps.append(self._counters["step"])
        return True

    def _accepts(self, name: str) -> bool:
        """Keep to one spelling of the name: the one that was asked for if it turns up, or else the first."""
        if name == self._name and self._found_as != name:
            del self.values[:], self.epochs[:], self.steps[:]
        if name == self._name or self._found_as is None:
            self._found_as = name
        return name == self._found_as

    def _drop_repeated(self) -> None:
        """Drop the reports from the present epoch and step on, or all of them if neither is known."""
        epoch, step = self._counters["epoch"], self._counters["step"]
        kept = 0
        for earlier_epoch, earlier_step in zip(self.epochs, self.steps):
            is_told_by_epoch = earlier_epoch < epoch or earlier_epoch > epoch  # Neither holds for NaN.
            is_before = earlier_epoch < epoch if is_told_by_epoch else earlier_step < step
            if not is_before:
                break
            kept += 1
        del self.values[kept:], self.epochs[kept:], self.steps[kept:]
