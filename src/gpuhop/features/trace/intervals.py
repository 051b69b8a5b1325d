"""These functions do arithmetic on time intervals."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from .spans import Interval, Series

# A span is packed into one integer, which sorts as a tuple would in a third of the memory.
_BITS = 64
_MASK = (1 << _BITS) - 1
SPANS_PER_WINDOW = 20_000  # Spans are sorted one window of time after another, so that memory stays small.
_SAMPLES_PER_WINDOW = 100


class Intervals(NamedTuple):
    """These intervals are sorted and disjoint."""

    starts: Sequence[int]
    ends: Sequence[int]

    @property
    def length(self) -> int:
        return sum(self.ends) - sum(self.starts)

    @property
    def span(self) -> int:
        """This is the time from the first start to the last end."""
        return self.ends[-1] - self.starts[0] if self.starts else 0

    def gaps(self) -> Iterator[Interval]:
        """Yield the intervals that lie between these."""
        return zip(self.ends, islice(self.starts, 1, None), strict=False)


def union(series: Iterable[Series]) -> Intervals:
    """Return the intervals that at least one span covers."""
    starts, ends = array("q"), array("q")
    last = None
    for window in _windows(list(series)):
        packed = [
            start << _BITS | duration
            for each in window
            for start, duration in zip(each.starts, each.durations, strict=True)
        ]
        packed.sort()
        for span in packed:
            start = span >> _BITS
            end = start + (span & _MASK)
            if last is None or start > last:
                starts.append(start)
                ends.append(end)
                last = end
            elif end > last:
                ends[-1] = last = end
    return Intervals(starts, ends)


def overlap(some: Iterable[Interval], others: Intervals) -> int:
    """Return the time that some sorted and disjoint intervals share with the others."""
    starts, ends = others
    if not starts:
        return 0
    total = at = 0
    for start, end in some:
        while at < len(starts) and starts[at] < end:
            total += max(0, min(end, ends[at]) - max(start, starts[at]))
            if ends[at] > end:
                break
            at += 1
    return total


def self_times(lane: Sequence[Series]) -> Counter[str]:
    """Return, for each name, the time of one thread's spans less that of the spans nested in them."""
    own = [*(sum(each.durations) for each in lane), 0]
    stack: list[tuple[int, int]] = []
    outer_end, outer = 1 << _BITS, len(lane)  # A sentinel span that contains all the others.
    for window in _windows(lane):
        starts: list[int] = []
        durations: list[int] = []
        numbers: list[int] = []
        for number, each in enumerate(window):
            starts += each.starts
            durations += each.durations
            numbers += [number] * len(each.starts)
        order = sorted(range(len(starts)), key=durations.__getitem__, reverse=True)
        order.sort(key=starts.__getitem__)
        for at in order:
            start = starts[at]
            end = start + durations[at]
            while outer_end <= start:
                outer_end, outer = stack.pop()
            own[outer] -= (end if end < outer_end else outer_end) - start
            stack.append((outer_end, outer))
            outer_end, outer = end, numbers[at]
    totals: Counter[str] = Counter()
    for each, time in zip(lane, own, strict=False):
        totals[each.name] += max(time, 0)
    return totals


def _windows(series: Sequence[Series]) -> Iterator[list[Series]]:
    """Yield, for one window of time after another, the part of each series that starts in it."""
    stride = max(SPANS_PER_WINDOW // _SAMPLES_PER_WINDOW, 1)
    samples = sorted(start for each in series for start in each.starts[stride::stride])
    taken = [0] * len(series)
    for end in [*samples[_SAMPLES_PER_WINDOW::_SAMPLES_PER_WINDOW], 1 << _BITS]:
        until = [bisect_left(each.starts, end) for each in series]
        yield [
            each._replace(times=each.times[2 * first : 2 * last])
            for each, first, last in zip(series, taken, until, strict=True)
        ]
        taken = until
