"""`Peaks` predicts how much memory a task will need, from the tasks that were like it."""

import itertools
import math
from collections import defaultdict, deque
from typing import Deque, Dict, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Tuple

Parameters = Mapping[str, str]
_Key = Tuple[Optional[str], ...]

_REMEMBERED = 200
_RECENT = 20
_ENOUGH_FOR_AN_EXCEPTION = 6
_ENOUGH_FOR_A_TREND = 6
_ALIKE = 1.25
_ALIKE_MEGABYTES = 32


class Peak(NamedTuple):
    """A peak is the most memory that one task was seen to hold."""

    parameters: Parameters
    megabytes: float


class Peaks:
    """Tasks are alike if they agree in the parameters that have mattered to memory, as a batch size does."""

    def __init__(self, megabytes: float = 0.0) -> None:
        """Until a task has ended, tasks are expected to need at least `megabytes`."""
        self._assumed = megabytes
        self._ended: Deque[Peak] = deque(maxlen=_REMEMBERED)
        self._has_new_peaks = False
        self._names: List[str] = []
        self._by_key: Dict[_Key, float] = {}
        self._rising: Dict[str, List[Tuple[float, float]]] = {}
        self.usual = megabytes  # For a task that is like none so far.

    def add(self, peak: Peak) -> None:
        """Take in the peak of a task that has ended. It counts from the next `update`."""
        self._ended.append(peak)
        self._has_new_peaks = True

    def update(self, running: Iterable[Peak]) -> None:
        """Work out the predictions. The peak of a task that is still running can only raise them."""
        if self._has_new_peaks:
            self._names, self._has_new_peaks = _names_that_matter(self._ended), False
            names = self._ended[-1].parameters if self._names else ()
            self._rising = {name: _rising_peaks(self._ended, name) for name in names}
        so_far = _grouped(running, self._names)
        groups = _grouped(self._ended, self._names)
        self._by_key = {key: _highest(values, so_far.get(key, [])) for key, values in groups.items()}
        ended = [peak.megabytes for peak in self._ended] or [self._assumed]
        self.usual = _highest(ended, [value for values in so_far.values() for value in values])

    def expected(self, parameters: Parameters) -> float:
        key = _key(parameters, self._names)
        if key in self._by_key:
            return self._by_key[key]
        # A search draws a new width each time. If memory rises with that, the next larger one's peak is a bound.
        bounds = [self.usual]
        for name, points in self._rising.items():
            value = _number(parameters.get(name))
            bounds += [megabytes for seen, megabytes in points if seen >= value][:1]
        return min(bounds)


def _highest(ended: List[float], running: List[float]) -> float:
    """Return the highest of the recent peaks. Among many, one that stands alone does not set the rule."""
    ordered = sorted(ended[-_RECENT:] + running)
    is_exception = len(ended) >= _ENOUGH_FOR_AN_EXCEPTION and ordered[-1] > _ALIKE * ordered[-2]
    return ordered[-2] if is_exception else ordered[-1]


def _names_that_matter(peaks: Sequence[Peak]) -> List[str]:
    """Return the parameters without which tasks with different peaks would seem alike."""
    values = defaultdict(set)
    for peak in peaks:
        for name, value in peak.parameters.items():
            values[name].add(value)
    # Those with the most values are left out first, since a seed or an output's name tells any two tasks apart.
    names = sorted((name for name in values if len(values[name]) > 1), key=lambda name: -len(values[name]))
    for name in list(names):
        others = [other for other in names if other != name]
        if all(map(_are_alike, _grouped(peaks, others).values())):
            names = others
    return names


def _rising_peaks(peaks: Sequence[Peak], name: str) -> List[Tuple[float, float]]:
    """Return a parameter's values in order, each with the highest peak up to it, if peaks rise with it. Else none."""
    points = [(_number(peak.parameters.get(name)), peak.megabytes) for peak in peaks]
    if len(points) < _ENOUGH_FOR_A_TREND or any(math.isnan(value) for value, _ in points):
        return []
    values, megabytes = zip(*sorted(points, key=lambda point: (point[0], -point[1])))
    highest = list(itertools.accumulate(megabytes, max))
    is_rising = all(most <= _ALIKE * own + _ALIKE_MEGABYTES for most, own in zip(highest, megabytes))
    return list(zip(values, highest)) if is_rising else []


def _number(text: Optional[str]) -> float:
    try:
        return float(text or "")
    except ValueError:
        return math.nan


def _are_alike(megabytes: List[float]) -> bool:
    """Tell whether no peak is well above the median. One below it may be a reading that missed the peak."""
    median = sorted(megabytes)[(len(megabytes) - 1) // 2]
    return max(megabytes) <= _ALIKE * median + _ALIKE_MEGABYTES


def _grouped(peaks: Iterable[Peak], names: Sequence[str]) -> Dict[_Key, List[float]]:
    groups = defaultdict(list)
    for peak in peaks:
        groups[_key(peak.parameters, names)].append(peak.megabytes)
    return groups


def _key(parameters: Parameters, names: Sequence[str]) -> _Key:
    return tuple(map(parameters.get, names))
