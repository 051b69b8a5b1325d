"""A `Collector` turns a trace's events into spans of whole nanoseconds, and classifies them as GPU or CPU work."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain
from operator import add, itemgetter, le
from typing import Any, NamedTuple

from ...remote.system import formatting
from .reader import Event

KERNEL, COPY, STEP, PYTHON, CPU = "kernel", "copy", "step", "python", "cpu"

_KINDS = {
    "kernel": KERNEL,
    **dict.fromkeys(("memcpy", "memset", "gpu_memcpy", "gpu_memset"), COPY),
    "python_function": PYTHON,
    # These cover other events, and are no work of their own.
    **dict.fromkeys(("gpu_user_annotation", "cuda_sync", "cuda_profiler_range", "overhead"), None),
}
_STEP = re.compile(r"ProfilerStep#\d+")
_JAX_GPU = re.compile(r"/device:GPU:(\d+)")
_JAX_STEP = "step_num"
_MAX_TIMESTAMP = 2**63
_LONGEST_SILENCE_AT_START = 1e5  # In microseconds, like the next.
_LONGEST_EVENT = 3.6e9
SPANS_PER_SORT = 20_000

Interval = tuple[int, int]


class Series(NamedTuple):
    """A `Series` holds spans of one name on one lane, which is a thread or a stream."""

    kind: str
    name: str
    category: str
    lane: tuple[str, str]
    device: str | None
    times: memoryview  # Start, duration, start, duration... in the order of the starts.

    @property
    def starts(self) -> memoryview:
        return self.times[::2]

    @property
    def durations(self) -> memoryview:
        return self.times[1::2]

    def intervals(self) -> Iterator[Interval]:
        starts = self.starts
        return zip(starts, map(add, starts, self.durations), strict=True)


class Collector:
    """A `Collector` is fed a trace's events in batches, and groups them into series."""

    def __init__(self) -> None:
        self.events = 0
        self._times: dict[tuple[Any, ...], array[int]] = defaultdict(lambda: array("q"))
        self._edges: dict[tuple[str, str], list[Event[Any]]] = defaultdict(list)
        self._labels: dict[tuple[str, ...], str] = {}  # The names of processes and threads.
        self._at_zero: list[Event[Any]] = []
        self._untimed = self._unpaired = 0
        self._origin: int | None = None  # Times count from it, so that scaling a float loses no nanosecond.

    def add(self, events: list[Event[Any]]) -> None:
        self.events += len(events)
        for event in self._add_complete(events):
            lane = str(event.pid), str(event.tid)
            if event.ph != "M":
                self._edges[lane].append(event)
            elif event.args and event.name in ("process_name", "thread_name"):
                self._labels[lane if event.name == "thread_name" else lane[:1]] = str(event.args.name)

    def finish(self) -> tuple[list[Series], list[str]]:
        """Return all series, and a description of each kind of event that was left out."""
        while self._edges:
            self._add_complete(self._pair(self._edges.popitem()[1]))
        self._add_complete(self._plausible_at_zero(), sets_zero_aside=False)
        series = [found for key, times in self._times.items() if times and (found := self._classify(key, times))]
        series = [part for each in series for part in _in_order(each)]
        counts = {"with no valid time": self._untimed, "whose B or E is missing": self._unpaired}
        return _name_devices(series), [f"{formatting.count(n, 'event')} {why}" for why, n in counts.items() if n]

    def _add_complete(self, events: Iterable[Any], sets_zero_aside: bool = True) -> list[Event[Any]]:
        """Store the complete ("X") events, and return the begin, end and metadata events. This is the hot loop."""
        others = []
        times, origin = self._times, self._origin
        for event in events:
            if event.ph != "X":
                if event.ph in {"B", "E", "M"}:
                    others.append(event)
                continue
            args, category, name, device = event.args, event.cat, event.name, None
            if args is not None:
                device = args.device
                if args.step_num is not None and not category:
                    category, name = _JAX_STEP, f"{name}#{args.step_num}"
                if device is not None and type(device) is not int:
                    device = str(device)
            try:
                if event.dur < 0:
                    raise ValueError
                if event.ts <= 0 and sets_zero_aside:
                    self._at_zero.append(event)
                    continue
                if origin is None:
                    origin = self._origin = int(event.ts) if abs(event.ts) < _MAX_TIMESTAMP else None
                span = [round((event.ts - origin) * 1000), round(event.dur * 1000)]
                times[category, name, event.pid, event.tid, device].fromlist(span)
            except (TypeError, ValueError, ArithmeticError):
                self._untimed += 1
        return others

    def _plausible_at_zero(self) -> list[Event[Any]]:
        """Return those of the events at or before time 0 whose time is plausible.

        Kineto gives the time 0 to a kernel whose time it has lost, but in some traces time really begins there.
        """
        spans = [times for times in self._times.values() if times]
        if not (self._at_zero and spans) or self._origin is None:
            return self._at_zero
        first = min(min(times[::2]) for times in spans) / 1000 + self._origin
        last = max(max(map(add, times[::2], times[1::2])) for times in spans) / 1000 + self._origin
        earliest = first - max(last - first, _LONGEST_SILENCE_AT_START)
        # An event that has lost only its start seems to have run since time 0, so a huge duration is ignored.
        kept = [each for each in self._at_zero if earliest <= float(each.ts or 0) + _plausible_duration(each.dur)]
        self._untimed += len(self._at_zero) - len(kept)
        return kept

    def _pair(self, edges: list[Event[Any]]) -> Iterator[Event[Any]]:
        """Yield a complete event for each pair of a begin ("B") and an end ("E") event of one lane."""
        timed = [edge for edge in edges if edge.ts is not None and edge.ts == edge.ts]  # NaN is not equal to itself.
        self._untimed += len(edges) - len(timed)
        opened: list[Any] = []
        for edge in sorted(timed, key=lambda edge: edge.ts):  # type: ignore[arg-type, return-value]
            if edge.ph == "B":
                opened.append(edge)
            elif opened:
                begun = opened.pop()
                begun.dur, begun.args = _elapsed(begun.ts, edge.ts), begun.args or edge.args
                begun.ph = "X"
                yield begun
            else:
                self._unpaired += 1
        self._unpaired += len(opened)

    def _classify(self, key: tuple[Any, ...], times: "array[int]") -> Series | None:
        """Return the series for a group of spans, or None if they only repeat or cover other events."""
        category = (key[0] or "").lower()
        name = "" if key[1] is None else str(key[1])
        lane = (str(key[2]), str(key[3]))
        device = None if key[4] is None else str(key[4])
        kind = _KINDS.get(category, CPU)
        if kind == CPU and (jax := _JAX_GPU.search(self._labels.get(lane[:1], ""))):
            if not self._labels.get(lane, "").startswith("Stream"):
                return None  # The same work again, by operator and module.
            kind = COPY if name.lower().startswith(("memcpy", "memset")) else KERNEL
            device = jax[1]
        elif kind == CPU and (category == _JAX_STEP or _STEP.fullmatch(name)):
            kind = STEP
        elif kind == CPU and not category and name.startswith("$"):  # As JAX marks Python's functions.
            kind = PYTHON
        if kind is None or (category == "trace" and name.startswith("PyTorch Profiler")):
            return None
        return Series(kind, name, category, lane, device if kind in (KERNEL, COPY) else None, memoryview(times))


def _in_order(series: Series) -> list[Series]:
    """Sort spans by their starts, in place, unless they are in order already, as is usual.

    A long series is sorted in parts, which are returned, since a span takes eight times the memory meanwhile.
    """
    if all(map(le, series.starts, series.starts[1:])):
        return [series]
    size = 2 * SPANS_PER_SORT
    parts = [series._replace(times=series.times[at : at + size]) for at in range(0, len(series.times), size)]
    for part in parts:
        spans = sorted(zip(part.starts, part.durations, strict=True), key=itemgetter(0))
        part.times[:] = memoryview(array("q", chain.from_iterable(spans)))
    return parts


def _plausible_duration(duration: float | None) -> float:
    """Return the duration, or 0 if it is missing or too long to be real."""
    return duration if duration and duration < _LONGEST_EVENT else 0


def _elapsed(start: Any, end: Any) -> float | None:
    """Return `end - start`, computed in decimal so that large timestamps lose no precision, or None if that fails."""
    try:
        return float(Decimal(str(end)) - Decimal(str(start)))
    except ArithmeticError:
        return None


def _name_devices(series: list[Series]) -> list[Series]:
    """Name the device of each GPU series by its number, and by its process too if a merged trace repeats a number."""
    numbers = {each.lane[0]: each.device for each in series if each.device is not None}

    def number(each: Series) -> str:
        return each.device or numbers.get(each.lane[0]) or each.lane[0]

    places = {(number(each), each.lane[0]) for each in series if each.kind in (KERNEL, COPY)}
    repeats = len(places) > len(dict(places))
    named = []
    for each in series:
        if each.kind in (KERNEL, COPY):
            device = f"{number(each)} (pid {each.lane[0]})" if repeats else number(each)
            each = each._replace(device=device)
        named.append(each)
    return named
