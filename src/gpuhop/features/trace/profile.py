"""These functions load a profile from a trace file, or from a folder with a trace for each rank."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from .measures import Device, Measures, Tally, measure
from .reader import NotATrace, Reader
from .spans import Collector

_RANK_IN_NAME = re.compile(r"rank[-_]?(\d+)", re.IGNORECASE)
_TIME_IN_NAME = re.compile(r"\.\d{10,}(?=\.pt\.trace\.json)")
_JAX_COPY = "perfetto_trace.json.gz"


@dataclass
class Profile:
    """A `Profile` holds the figures of each rank. Its `steps` and `whole` are those of the slowest rank."""

    ranks: list[Measures]
    warnings: list[str]
    damaged: list[str]  # The files that could be read only in part.

    @cached_property
    def devices(self) -> list[Device]:
        return [device for rank in self.ranks for device in rank.devices]

    @cached_property
    def gpu(self) -> Device:
        """Return the times of all devices, summed."""
        return Device("all", *(sum(getattr(each, key) for each in self.devices) for key in Device._fields[1:]))

    @cached_property
    def slowest(self) -> Measures:
        """Return the rank that takes longest apart from waiting, since all ranks end each step together."""
        return max(self.ranks, key=lambda rank: (rank.whole - rank.waiting) / (len(rank.steps) or 1))

    @property
    def steps(self) -> dict[str, int]:
        return self.slowest.steps

    @property
    def whole(self) -> int:
        return self.slowest.whole

    def tally(self, part: Callable[[Measures], Tally]) -> Tally:
        """Sum one of the ranks' tallies over all ranks."""
        total = Tally()
        for rank in self.ranks:
            total.add(part(rank))
        return total

    def label(self, rank: Measures) -> str:
        """Return "rank N", or the file's name if the rank is unknown or not unique."""
        is_unique = rank.rank is not None and [each.rank for each in self.ranks].count(rank.rank) == 1
        return f"rank {rank.rank}" if is_unique else os.path.basename(rank.file)


def load(path: str) -> Profile:
    """Read a trace file or a folder of them. The path `-` means standard input."""
    warnings: list[str] = []
    damaged: list[str] = []
    if not os.path.isdir(path):
        return Profile([_read(path, warnings, damaged)], warnings, damaged)
    ranks = []
    for file in _newest_recordings(_traces_in(path), warnings):
        try:
            ranks.append(_read(file, warnings, damaged))
        except NotATrace as error:
            warnings.append(f"skipped: {error}")
    if not ranks:
        raise GpuhopError("\n".join([f"{path} holds no trace. `gpuhop run --profile` records one", *warnings[:3]]))
    return Profile(sorted(ranks, key=lambda rank: (rank.rank is None, rank.rank, rank.file)), warnings, damaged)


def _newest_recordings(files: list[str], warnings: list[str]) -> list[str]:
    """Keep only the newest file of each worker.

    TensorBoard's handler writes a WORKER.TIME.pt.trace.json for each profiling window, and those are not ranks.
    """
    newest = {_TIME_IN_NAME.sub("", file): file for file in files}
    if older := len(files) - len(newest):
        warnings.append(f"left out {formatting.count(older, 'earlier recording')} of the same workers")
    return list(newest.values())


def _traces_in(top: str) -> list[str]:
    """Return a folder's JSON files, and those below it that are named as traces, as JAX and TensorBoard nest them."""
    found = []
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names = [name for name in names if name.endswith((".json", ".json.gz")) and not name.startswith(".")]
        names = [name for name in names if folder == top or "trace" in name]
        copies = {name[:-3] for name in names if name.endswith(".gz")}
        if len(names) > 1:
            copies.add(_JAX_COPY)
        found += [os.path.join(folder, name) for name in names if name not in copies]
    return sorted(found)


def _read(path: str, warnings: list[str], damaged: list[str]) -> Measures:
    """Read and measure one trace, and add any problems with it to `warnings` and `damaged`."""
    collector = Collector()
    with open(sys.stdin.fileno() if path == "-" else path, "rb") as file:
        reader = Reader(file, path)
        for events in reader:
            collector.add(events)
    series, left_out = collector.finish()
    if not series:
        why = "".join(f"\n{warning}" for warning in reader.warnings)
        raise NotATrace(f"{path} holds no event with a duration. Was the profiler running while the work was?{why}")
    warnings += reader.warnings + [f"{path}: left out {what}" for what in left_out]
    if reader.warnings:
        damaged.append(path)
    named = _RANK_IN_NAME.search(os.path.basename(path))
    rank = int(named[1]) if named and reader.rank is None else reader.rank
    return measure(path, rank, collector.events, series)
