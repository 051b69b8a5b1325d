"""These functions compute the figures of one trace, in nanoseconds. docs/reference/traces.md defines them."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from . import intervals
from .intervals import Intervals
from .spans import COPY, CPU, KERNEL, PYTHON, STEP, Series

BETWEEN_OPERATORS = "(outside any operator)"
LONGEST_GAPS = 5
SHORT_GAP = 100_000

_Key = TypeVar("_Key")
_LOADS_DATA = re.compile(r"DataLoader|DataPipe|IteratorGetNext", re.IGNORECASE)
_WAITS_FOR_GPU = re.compile(r"(cuda|cu|hip)(Memcpy|\w+Synchronize)")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")


@dataclass
class Tally:
    """A `Tally` holds the total time and the number of spans for each name."""

    total: Counter[str] = field(default_factory=Counter)
    count: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Tally") -> None:
        self.total.update(other.total)
        self.count.update(other.count)

    def top(self, limit: int) -> list[tuple[str, int]]:
        """Return the names with the most time, each with its total."""
        return heapq.nsmallest(limit, self.total.items(), key=lambda item: (-item[1], item[0]))


class Device(NamedTuple):
    """A `Device` holds the times of one GPU."""

    name: str
    span: int
    busy: int
    idle: int
    compute: int
    comm: int
    exposed_comm: int
    memory: int
    exposed_memory: int
    idle_for_data: int
    idle_while_awaited: int
    idle_in_short_gaps: int


class Gap(NamedTuple):
    """A `Gap` is a period in which a GPU was idle, with the CPU span that best explains it."""

    duration: int
    at: int  # Its start, counted from the device's first event.
    device: str
    cpu: str | None
    cpu_time: int


@dataclass
class Measures:
    """`Measures` holds the figures of one trace file, which is usually one rank."""

    file: str
    rank: int | None
    events: int
    steps: dict[str, int]
    devices: list[Device]
    gaps: list[Gap]
    kernels: Tally
    copies: Tally
    spans: Tally  # All CPU spans, nested ones included.
    operators: Tally  # Self time.
    lanes: int
    cpu_span: int
    cpu_busy: int  # Only where there is no GPU.
    loading: int
    cpu_comm: int

    @property
    def whole(self) -> int:
        """Return how long the work took. The steps alone would miss a GPU that lags behind the CPU."""
        return max([sum(self.steps.values()), *(device.span for device in self.devices)]) or self.cpu_span

    @property
    def waiting(self) -> int:
        """Return the time spent waiting for other ranks."""
        return max((device.exposed_comm for device in self.devices), default=self.cpu_comm)


def measure(file: str, rank: int | None, events: int, series: list[Series]) -> Measures:
    """Compute the figures of a trace from its spans."""
    cpu = [each for each in series if each.device is None]
    loading = intervals.union(each for each in cpu if each.kind == CPU and _LOADS_DATA.search(each.name))
    awaiting = intervals.union(each for each in cpu if _WAITS_FOR_GPU.match(each.name))
    devices, gaps = [], []
    on_device = _grouped((each for each in series if each.device is not None), lambda each: str(each.device))
    for name in sorted(on_device, key=lambda name: (len(name), name)):
        busy = intervals.union(on_device[name])
        devices.append(_device(name, on_device[name], busy, loading, awaiting))
        longest = heapq.nlargest(LONGEST_GAPS, busy.gaps(), key=lambda gap: gap[1] - gap[0])
        gaps += [(end - start, start, name, busy.starts[0]) for start, end in longest]
    covered = intervals.union([] if devices else cpu)
    steps = sorted((each for each in cpu if each.kind == STEP), key=lambda each: min(each.starts))
    return Measures(
        file=file,
        rank=rank,
        events=events,
        steps=_steps(steps),
        devices=devices,
        gaps=_explain_gaps(heapq.nlargest(LONGEST_GAPS, gaps), cpu),
        kernels=_tally(each for each in series if each.kind == KERNEL),
        copies=_tally(each for each in series if each.kind == COPY),
        spans=_tally(cpu),
        operators=_operators(cpu),
        lanes=len({each.lane for each in series}),
        cpu_span=covered.span,
        cpu_busy=covered.length,
        loading=loading.length,
        cpu_comm=intervals.union(each for each in cpu if each.name.startswith("gloo:")).length,
    )


def _grouped(series: Iterable[Series], key: Callable[[Series], _Key]) -> dict[_Key, list[Series]]:
    groups = defaultdict(list)
    for each in series:
        groups[key(each)].append(each)
    return groups


def _tally(series: Iterable[Series]) -> Tally:
    tally = Tally()
    for each in series:
        tally.total[each.name] += sum(each.durations)
        tally.count[each.name] += len(each.times) // 2
    return tally


def _steps(steps: list[Series]) -> dict[str, int]:
    """Return each step's duration. Where several threads or processes mark a step, the longest counts."""
    found: dict[str, int] = {}
    for each in steps:
        found[each.name] = max(found.get(each.name, 0), *each.durations)
    return found


def _device(name: str, series: list[Series], busy: Intervals, loading: Intervals, awaiting: Intervals) -> Device:
    """Compute one GPU's times from its spans, and from when the CPU was loading data or waiting for a GPU."""

    def covered(some: Iterable[Series]) -> int:
        return intervals.union(some).length

    kernels = [each for each in series if each.kind == KERNEL]
    comm = [each for each in kernels if "nccl" in each.name.lower()]
    span, busy_time, kernel_time = busy.span, busy.length, covered(kernels)
    compute = covered(each for each in kernels if "nccl" not in each.name.lower()) if comm else kernel_time
    return Device(
        name=name,
        span=span,
        busy=busy_time,
        idle=span - busy_time,
        compute=compute,
        comm=covered(comm),
        exposed_comm=kernel_time - compute,
        memory=covered(each for each in series if each.kind == COPY),
        exposed_memory=busy_time - kernel_time,
        idle_for_data=intervals.overlap(busy.gaps(), loading),
        idle_while_awaited=intervals.overlap(busy.gaps(), awaiting),
        idle_in_short_gaps=sum(end - start for start, end in busy.gaps() if end - start < SHORT_GAP),
    )


def _operators(cpu: list[Series]) -> Tally:
    """Return the self time and the number of calls of each CPU operator.

    Python functions count only where there is nothing else, so that capturing stacks changes no figure.
    """
    kinds = (CPU, STEP) if any(each.kind == CPU for each in cpu) else (PYTHON, STEP)
    series = [
        each._replace(name=BETWEEN_OPERATORS) if each.kind == STEP else each for each in cpu if each.kind in kinds
    ]
    tally = Tally(count=_tally(series).count)
    for lane in _grouped(series, lambda each: each.lane).values():
        tally.total.update(intervals.self_times(lane))
    return tally


def _explain_gaps(gaps: list[tuple[int, int, str, int]], cpu: list[Series]) -> list[Gap]:
    """Find what the CPU was doing in each gap, which is given as (duration, start, device, the device's first time).

    Only a thread that launches kernels can keep the GPU waiting, and short spans explain no gap.
    """
    if not gaps:
        return []
    launchers = {each.lane for each in cpu if each.category in _LAUNCHES or each.kind == STEP}
    shortest = gaps[-1][0] // 50
    spans = [
        (each, start, end)
        for each in cpu
        if each.kind != STEP and (each.lane in launchers or not launchers) and max(each.durations) > shortest
        for start, end in each.intervals()
        if end - start > shortest and any(start < at + time and at < end for time, at, _, _ in gaps)
    ]
    return [Gap(time, at - origin, device, *_cpu_activity(at, at + time, spans)) for time, at, device, origin in gaps]


def _cpu_activity(first: int, last: int, spans: list[tuple[Series, int, int]]) -> tuple[str | None, int]:
    """Return the name of the span that explains a gap, and its time within the gap.

    That is the innermost span that fills half of the gap, or else the operator that fills most of it.
    """
    inside = [(min(end, last) - max(start, first), end - start, each) for each, start, end in spans]
    inside = [span for span in inside if span[0] > 0]
    if large := [span for span in inside if span[0] * 2 >= last - first]:
        time, _, each = min(
            large, key=lambda span: (span[2].kind == PYTHON, not _LOADS_DATA.search(span[2].name), span[1])
        )
        return each.name, time
    times: Counter[tuple[str, tuple[str, str]]] = Counter()
    for time, _, each in inside:
        times[each.name, each.lane] += time
    if not times:
        return None, 0
    (name, _), time = times.most_common(1)[0]
    return name, min(time, last - first)
