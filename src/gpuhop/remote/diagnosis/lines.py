"""These functions turn the bytes of a log into the lines that are worth scanning, in constant memory.

The start and the end are read whole. Of the middle, only the lines around errors and a sample of the rest are read.
"""

import re
from collections import deque
from typing import Deque, Iterable, Iterator, List, NamedTuple, Tuple

_BLOCK_BYTES = 1 << 20
_BLOCKS_AT_THE_END = 2
_ERROR_MARKERS = (b"rror", b"Killed")  # Each costs a pass over the log.
_BEFORE_BYTES, _AFTER_BYTES, _SAMPLE_BYTES = 3000, 600, 600
_MAX_BYTES_AROUND_MARKERS = 24 << 20  # Beyond this, a log that is all errors is only sampled.
_MARKERS_PER_BLOCK = 3
_LONGEST_PART = 2000
_ESCAPE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*\x07?)?|\ufffd?\[[01](?:;\d+)*m|#033\[[\d;]*m|[\x00\ufeff]"
)
_STRAY_RETURN = re.compile(r"(?<=\S)\r(?=['\u2019]?: |['\u2019]$)|(?<=: )\r(?=: )|(?<=option -)\r", re.M)


class Stretch(NamedTuple):
    """A `Stretch` is a run of consecutive lines of a log."""

    first_line: int
    text: str
    sample_weight: int = 1  # In a sample, how many lines of the log each of these lines represents.


def whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Regroup chunks into blocks of about a megabyte that end with a whole line.

    A longer line is split, and its parts overlap.
    """
    pending: List[bytes] = []
    size = 0
    for chunk in chunks:
        pending.append(chunk)
        size += len(chunk)
        if size >= _BLOCK_BYTES:
            data = b"".join(pending)
            cut = data.rfind(b"\n", -_BLOCK_BYTES // 2) + 1
            yield data[:cut] if cut else data
            pending = [data[cut:] if cut else data[-200:].rpartition(b"\n")[2]]
            size = len(pending[0])
    if size:
        yield b"".join(pending)


def stretches(chunks: Iterable[bytes], first_line: int = 1) -> Iterator[Stretch]:
    """Yield the stretches to scan: all of the first and the last blocks, and excerpts of the others."""
    latest: Deque[bytes] = deque()
    line, bytes_left = first_line, _MAX_BYTES_AROUND_MARKERS
    is_first = True
    for block in chunks:
        latest.append(block)
        if len(latest) <= _BLOCKS_AT_THE_END:
            continue
        block, at = latest.popleft(), 0
        windows = [(0, len(block), 1)] if is_first else _windows(block, bytes_left > 0)
        for start, stop, sample_weight in windows:
            line += block.count(b"\n", at, start)
            yield Stretch(line, _clean(block[start:stop]), sample_weight)
            at, bytes_left = start, bytes_left - (stop - start)
        line += block.count(b"\n", at)
        is_first = False
    for block in latest:
        yield Stretch(line, _clean(block))
        line += block.count(b"\n")


def parts(line: str) -> List[str]:
    """Split a line into a progress bar's frames, and split very long frames into overlapping parts."""
    frames = line.split("\r") if "\r" in line else [line]
    if len(line) <= _LONGEST_PART:
        return frames
    step = _LONGEST_PART - 200
    return [frame[at : at + _LONGEST_PART] for frame in frames for at in range(0, max(len(frame) - 200, 1), step)]


def _windows(block: bytes, may_search: bool) -> List[Tuple[int, int, int]]:
    """Return the byte ranges of a block to scan, each with the number of lines that one of its lines stands for.

    These are the ranges around errors, if `may_search` is set, and a sample from the end of the block.
    """
    spans = []
    if may_search:
        for marker in _ERROR_MARKERS:
            at = -_AFTER_BYTES
            for _ in range(_MARKERS_PER_BLOCK):
                at = block.find(marker, at + _AFTER_BYTES)
                if at < 0:
                    break
                spans.append((max(at - _BEFORE_BYTES, 0), at + _AFTER_BYTES))
    windows, done = [], 0
    for start, stop in sorted(spans):
        start = max(_line_start(block, start), done)
        done = max(_line_start(block, stop + _AFTER_BYTES), stop, done)
        windows.append((start, done, 1))
    sample = _line_start(block, len(block) - _SAMPLE_BYTES)
    if done <= sample < len(block):
        sample_weight = (sample - done) // (len(block) - sample) + 1
        windows.append((sample, len(block), sample_weight))
    return windows


def _line_start(block: bytes, at: int) -> int:
    """Return the offset at which the line around `at` starts, or `at` itself if that start is far away."""
    at = min(max(at, 0), len(block))
    newline = block.rfind(b"\n", max(at - _AFTER_BYTES, 0), at)
    return newline + 1 if newline >= 0 else at


def without_escapes(text: str) -> str:
    """Return the text without terminal escape sequences, NULs and byte order marks."""
    return _ESCAPE.sub("", text)


def _clean(data: bytes) -> str:
    """Decode part of a log without its escapes, and write as ^M the carriage returns that a CRLF script causes."""
    text = without_escapes(data.decode(errors="replace"))
    return _STRAY_RETURN.sub("^M", text) if "\r" in text else text
