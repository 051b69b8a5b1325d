"""A `StepCount` follows how far a task has come, by whichever of its counters has lately moved most often."""

import math
import re
from collections import Counter, deque
from typing import Deque, Dict, NamedTuple, Optional

from . import names
from .names import Pairs

# tqdm's "12/100 [00:03<00:22, 4.00it/s", and Keras's "12/100 [==>" in both its styles. Not a download's.
_BAR = re.compile(
    r"(?<![\w./])(\d+)/(\d+)(?:\x1b\[0m)? "
    r"(?:\[[\d:<?]+, *[\d.]+ ?(?:s/)?(?:it|batch|step|epoch)|\[[=>.]|(?:\x1b\[\d+m)*\u2501)"
)
_LONGEST_BAR = 1000
_MOST_COUNTERS = 50
_MOVES_KEPT = 20
_REPORTS = "reports"


class Steps(NamedTuple):
    """This is how far a task has come by one of its counters."""

    counter: str
    done: float
    has_results: bool = True  # If not, it may still be preparing its data.


class _Counter:
    """This adds up how far a number has risen. One that falls has begun again, as with each epoch."""

    def __init__(self) -> None:
        self.total = 0.0
        self._last = 0.0

    def add(self, value: float) -> bool:
        """Take in the number, and tell whether it has moved."""
        last, self._last = self._last, value
        self.total += value - last if value >= last else value
        return value != last


class StepCount:
    """It counts steps, epochs and progress bars. Lines with results count only where there is none of those.

    A program may print at fixed times, and then its lines say nothing of its speed.
    """

    def __init__(self) -> None:
        self._counters: Dict[str, _Counter] = {}
        self._moves: Deque[str] = deque(maxlen=_MOVES_KEPT)  # The counter that made each.
        self._has_results = False
        self._reports = 0
        self.has_every_line = True

    @property
    def steps(self) -> Optional[Steps]:
        """This is None until the task has done something."""
        name, moves = (Counter(self._moves).most_common(1) or [("", 0)])[0]
        if moves > 1 or (moves and self._reports <= 2):  # One that has moved just once may be a setting.
            return Steps(name, self._counters[name].total, self._has_results)
        return Steps(_REPORTS, self._reports) if self._reports and self.has_every_line else None

    def add_metrics(self, source: str, pairs: Pairs) -> None:
        """Take in the metrics of one line, or of one record of a logger."""
        counters = [(name, value) for name, value in pairs if names.counter_kind(name) and 0 <= value < math.inf]
        for name, value in counters:
            self._count(f"{source} {name}", value)
        if any(names.is_result(name) for name, _ in pairs):
            self._has_results = True
            self._reports += 0 if counters else 1

    def add_line(self, line: str) -> None:
        """Take in a line of the log, which may be a progress bar."""
        bar = _BAR.search(line, 0, _LONGEST_BAR) if "/" in line else None
        if bar:
            self._count(f"bar of {bar[2]}", float(bar[1]))

    def _count(self, name: str, value: float) -> None:
        has_room = name in self._counters or len(self._counters) < _MOST_COUNTERS
        if has_room and self._counters.setdefault(name, _Counter()).add(value):
            self._moves.append(name)
