"""Read tasks' metrics where their logs are, in bounded time and memory."""

import json
import os
from collections import OrderedDict
from typing import IO, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from ..jobdir import paths
from ..system import files, wire
from . import metric_lines
from .metric_lines import Pair

FILE = "metrics.json"
COUNTERS = ("step", "global_step", "iter", "iteration", "epoch")

_MAX_METRICS = 500
_LARGEST_FILE = 16 << 20
_BLOCK_BYTES = 1 << 18
_WINDOWS = 32
_MAX_POINTS = 200


class LastValues(NamedTuple):
    """These are the last values of one task's metrics."""

    metrics: Dict[str, float]
    is_partial: bool  # Whether only parts of its log were read.
    fault: Optional[str]  # Why its metrics.json could not be read.


@wire.endpoint
def last_values(folder: str, attempts: Sequence[Sequence[int]], most_bytes: Optional[int]) -> Iterator[LastValues]:
    """Yield the metrics of each of these pairs of task and attempt."""
    for task, attempt in attempts:
        source = _Source(folder, task, attempt, most_bytes)
        last: Dict[str, float] = {}
        seen: OrderedDict[str, None] = OrderedDict()
        for pairs in source.lines(tail_share=0.75):
            for name, value in pairs:
                last[name] = value
                seen[name] = None
                seen.move_to_end(name)
                if len(last) > _MAX_METRICS:
                    del last[seen.popitem(last=False)[0]]
        yield LastValues(last, source.is_partial, source.fault)


@wire.endpoint
def histories(
    folder: str, attempts: Sequence[Sequence[int]], names: List[str], most_bytes: Optional[int]
) -> Iterator[Dict[str, List[Tuple[int, float, Optional[Pair]]]]]:
    """Yield evenly thinned points of each metric, for each of these pairs of task and attempt.

    A point is a position, a value, and the counter on its line, if any.
    """
    for task, attempt in attempts:
        found = {name: _History() for name in names}
        for pairs in _Source(folder, task, attempt, most_bytes).lines(tail_share=1 / _WINDOWS):
            counters = {name.lower(): (name, value) for name, value in pairs}
            counter = next((counters[name] for name in COUNTERS if name in counters), None)
            for name, value in pairs:
                if name in found:
                    found[name].add(value, counter)
        yield {name: history.points() for name, history in found.items()}


class _History:
    """A history keeps a bounded, evenly spaced sample of a metric's values, and always the last one."""

    def __init__(self) -> None:
        self._kept: List[Tuple[int, float, Optional[Pair]]] = []
        self._last: List[Tuple[int, float, Optional[Pair]]] = []
        self._count = 0
        self._stride = 1

    def add(self, value: float, counter: Optional[Pair]) -> None:
        self._last = [(self._count + 1, value, counter)]
        if self._count % self._stride == 0:
            self._kept.append(self._last.pop())
            if len(self._kept) > _MAX_POINTS:
                self._kept, self._stride = self._kept[::2], self._stride * 2
        self._count += 1

    def points(self) -> List[Tuple[int, float, Optional[Pair]]]:
        return self._kept + self._last


class _Source:
    """A source reads the log of one attempt and then the task's metrics.json, whose values therefore win."""

    def __init__(self, folder: str, task: int, attempt: int, most_bytes: Optional[int]) -> None:
        self._log = f"{folder}/{paths.task_log(task, attempt)}"
        self._file = f"{folder}/{paths.OUT}/{task}/{FILE}"
        self._most_bytes = most_bytes
        self.is_partial = False
        self.fault: Optional[str] = None

    def lines(self, tail_share: float) -> Iterator[List[Pair]]:
        """Yield the metrics of each line or entry that has any.

        Of a log that is over the limit, only evenly spaced windows and the end are read. The end gets `tail_share` of
        the limit.
        """
        for path, pairs in ((self._log, self._of_log(tail_share)), (self._file, self._of_file())):
            try:
                if os.path.isfile(path):
                    yield from filter(None, pairs)
            except OSError as error:
                self.fault = f"{path}: {error.strerror}"
            except (ValueError, RecursionError) as error:
                self.fault = f"{path} was not read to its end: {error}"

    def _of_log(self, tail_share: float) -> Iterator[List[Pair]]:
        with open(self._log, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            stretches = [(0, size)]
            if self._most_bytes and size > self._most_bytes:
                self.is_partial = True
                tail = int(self._most_bytes * tail_share)
                count = max(1, min(_WINDOWS, self._most_bytes >> 16))
                starts = ((size - tail) * n // count for n in range(count))
                stretches = [(at, at + (self._most_bytes - tail) // count) for at in starts] + [(size - tail, size)]
            for start, end in stretches:
                yield from map(metric_lines.LineReader().read, _whole_lines(file, start, end, size))

    def _of_file(self) -> Iterator[List[Pair]]:
        """Yield the metrics of metrics.json, which holds one JSON value, or several in a row if it was appended to."""
        if os.path.getsize(self._file) > _LARGEST_FILE:
            raise ValueError(f"it is over {_LARGEST_FILE >> 20} MB")
        data = files.read_bytes(self._file)
        text, at = data.decode(json.detect_encoding(data), "replace").strip(), 0
        while at < len(text):
            value, at = metric_lines.decode(text, at)
            for entry in value if isinstance(value, list) else [value]:
                yield list(metric_lines.flatten(entry, lists=True))
            while text[at : at + 1].isspace():
                at += 1


def _whole_lines(file: IO[bytes], start: int, end: int, size: int) -> Iterator[str]:
    """Yield the lines between two offsets, except those that the range cuts or that are longer than a block."""
    file.seek(start)
    rest, is_cut = b"", start > 0
    for at in range(start, end, _BLOCK_BYTES):
        block = file.read(min(_BLOCK_BYTES, end - at)).replace(b"\r", b"\n").replace(b"\b", b"\n")
        whole, ending, rest = (rest + block).rpartition(b"\n")
        if ending:
            lines = whole.decode("utf-8", "replace").split("\n")
            yield from filter(None, lines[1:] if is_cut else lines)
            is_cut = False
        if len(rest) > _BLOCK_BYTES:
            rest, is_cut = b"", True
    if end == size and not is_cut:
        yield rest.decode("utf-8", "replace")
