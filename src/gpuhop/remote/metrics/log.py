"""A `Log` yields the metrics of each line of a task's output."""

import os
from typing import Callable, Iterator, Optional, Sequence

from .appended import AppendedLines
from .lines import LineReader
from .names import Pairs

_BLOCK_BYTES = 1 << 18
_WINDOWS = 32
_HEAD_BYTES = 1 << 16


class Log:
    """A log is read either as it grows, or all at once when a client asks."""

    def __init__(self, path: str, patterns: Sequence[str], on_line: Optional[Callable[[str], None]] = None) -> None:
        self._on_line = on_line
        self.path = path
        self.is_partial = False  # Whether parts of it were skipped.
        self._file = AppendedLines(path)
        self._reader = LineReader(patterns)

    @property
    def is_at_end(self) -> bool:
        return self._file.is_at_end

    def read(self, most_bytes: int, has_ended: bool) -> Iterator[Pairs]:
        """Yield the metrics of the whole lines among the next bytes."""
        lines = self._file.lines(most_bytes, has_ended)
        if self._on_line:
            for line in lines:
                self._on_line(line)
        return filter(None, map(self._reader.read, lines))

    def skip_to_tail(self, most_bytes: int) -> bool:
        """Leave at most that many bytes unread, and tell whether any were skipped."""
        offset = (os.path.getsize(self.path) if os.path.isfile(self.path) else 0) - most_bytes
        is_behind = offset > self._file.offset
        if is_behind:
            self._file.jump_to(offset)
        return is_behind

    def read_all(self, most_bytes: Optional[int], has_ended: bool, tail_share: float = 0.75) -> Iterator[Pairs]:
        """Yield the metrics of the whole log or, if it is over the limit, of evenly spaced windows and of its end."""
        size = os.path.getsize(self.path) if os.path.isfile(self.path) else 0
        if most_bytes and size > most_bytes:
            self.is_partial = True
            tail = int(most_bytes * tail_share)
            count = max(1, min(_WINDOWS, most_bytes // _HEAD_BYTES))
            for number in range(count):
                self._file.jump_to((size - tail) * number // count)
                yield from self.read((most_bytes - tail) // count, has_ended=False)
            self._file.jump_to(size - tail)
        while self._file.offset <= size and size and not self.is_at_end:  # What is added meanwhile is left.
            yield from self.read(_BLOCK_BYTES, has_ended)
