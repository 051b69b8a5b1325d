"""These functions do arithmetic on time intervals."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from .spans import Interval, Series

# A span is packed into one integer, which sorts as a tuple would in a third of the memory.
_BITS = 64
_MASK = (1 << _BITS) - 1


def union(series: Iterable[Series]) -> list[Interval]:
    """Return the sorted, disjoint intervals that at least one span covers."""
    packed = [start << _BITS | dur for each in series for start, dur in zip(each.starts, each.durations, strict=True)]
    if not packed:
        return []
    packed.sort()
    merged = []
    first = last = packed[0] >> _BITS
    for span in packed:
        start = span >> _BITS
        if start > last:
            merged.append((first, last))
            first = start
        if (end := start + (span & _MASK)) > last:
            last = end
    return [*merged, (first, last)]


def length(intervals: Iterable[Interval]) -> int:
    return sum(end - start for start, end in intervals)


def between(intervals: Sequence[Interval]) -> Iterator[Interval]:
    """Yield the gaps between sorted, disjoint intervals."""
    return ((intervals[at - 1][1], intervals[at][0]) for at in range(1, len(intervals)))


def overlap(some: Iterable[Interval], others: Sequence[Interval]) -> int:
    """Return the time that two lists of intervals share. Each list must be sorted and disjoint."""
    if not others:
        return 0
    total = at = 0
    for start, end in some:
        while at < len(others) and others[at][0] < end:
            total += max(0, min(end, others[at][1]) - max(start, others[at][0]))
            if others[at][1] > end:
                break
            at += 1
    return total


def self_times(lane: Sequence[Series]) -> Counter[str]:
    """Return, for each name, the time of one thread's spans less that of the spans nested in them."""
    starts, durations, numbers = array("q"), array("q"), array("i")
    for number, each in enumerate(lane):
        starts += each.starts
        durations += each.durations
        numbers += array("i", [number]) * (len(each.times) // 2)
    order = sorted(range(len(starts)), key=durations.__getitem__, reverse=True)
    order.sort(key=starts.__getitem__)
    own = [*(sum(each.durations) for each in lane), 0]
    stack: list[tuple[int, int]] = []
    outer_end, outer = 1 << _BITS, len(lane)  # A sentinel span that contains all the others.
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
