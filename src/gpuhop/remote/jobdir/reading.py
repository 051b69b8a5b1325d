"""These endpoints read many files of a job folder in one round trip."""

import os
import zlib
from typing import Iterator, List, NamedTuple, Optional, Tuple, Union

from ..system import files, wire

# A file's name in the folder, the offset to read from, and perhaps a size. A negative offset counts from the end.
Part = Union[Tuple[str, int], Tuple[str, int, int]]

_BATCH_BYTES = 1 << 18
_BATCH_PIECES = 2000
_BATCHES_LEFT_PLAIN = 16  # After one that did not shrink.


class Batch(NamedTuple):
    """A batch holds pieces of one or more parts, one after another."""

    numbers: List[int]  # Which part each piece is from.
    sizes: List[int]
    data: bytes
    is_compressed: bool

    def pieces(self) -> Iterator[Tuple[int, bytes]]:
        """Yield each piece with the number of its part."""
        data, at = zlib.decompress(self.data) if self.is_compressed else self.data, 0
        for number, size in zip(self.numbers, self.sizes):
            yield number, data[at : at + size]
            at += size


@wire.endpoint
def read_parts(folder: str, parts: List[Part], compress: bool) -> Iterator[Batch]:
    """Yield the parts in order, each at most to its file's present end. A file that is missing gives an empty piece."""
    plain_left = 0
    for batch in _batches(folder, parts):
        if compress and not plain_left:
            packed = zlib.compress(batch.data, 1)
            if len(packed) < 0.8 * len(batch.data):
                batch = batch._replace(data=packed, is_compressed=True)
            else:
                plain_left = _BATCHES_LEFT_PLAIN
        elif plain_left:
            plain_left -= 1
        yield batch


@wire.endpoint
def count_lines(folder: str, names: List[str], but_last: int) -> List[Tuple[int, int]]:
    """Return for each file the offset at which its last `but_last` bytes begin, and the number of lines before it."""
    return [_count_lines(f"{folder}/{name}", but_last) for name in names]


@wire.endpoint
def first_lines(folder: str, names: List[str], limit: int) -> List[Optional[bytes]]:
    """Return up to `limit` bytes of each file's first line, or None for a file that is missing."""
    lines: List[Optional[bytes]] = []
    for name in names:
        try:
            with open(f"{folder}/{name}", "rb") as file:
                lines.append(file.readline(limit))
        except FileNotFoundError:
            lines.append(None)
    return lines


@wire.endpoint
def sizes(folder: str, names: List[str]) -> List[int]:
    """Return the size of each file, which is 0 for one that is missing."""
    return [size_of(f"{folder}/{name}") for name in names]


def size_of(path: str) -> int:
    """Return the size of a file, or 0 if it is missing. It is opened, since NFS may answer a stat from its cache."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.seek(0, os.SEEK_END)
    except FileNotFoundError:
        return 0


def _batches(folder: str, parts: List[Part]) -> Iterator[Batch]:
    numbers: List[int] = []
    pieces: List[bytes] = []
    size = 0
    for number, (name, *extent) in enumerate(parts):
        for piece in pieces_of(f"{folder}/{name}", *extent):
            numbers.append(number)
            pieces.append(piece)
            size += len(piece)
            if size >= _BATCH_BYTES or len(pieces) >= _BATCH_PIECES:
                yield Batch(numbers, list(map(len, pieces)), b"".join(pieces), False)
                numbers, pieces, size = [], [], 0
    if pieces:
        yield Batch(numbers, list(map(len, pieces)), b"".join(pieces), False)


def pieces_of(path: str, offset: int, size: Optional[int] = None) -> Iterator[bytes]:
    """Yield at least one piece of a file. What is added after it was opened is left, or the read might never end."""
    try:
        file = open(path, "rb", buffering=0)  # noqa: SIM115
    except FileNotFoundError:
        yield b""
        return
    with file:
        end = file.seek(0, os.SEEK_END)
        at = file.seek(max(0, end + offset) if offset < 0 else offset)
        if size is not None:
            end = min(end, at + size)
        while True:
            piece = file.read(max(min(end - at, _BATCH_BYTES), 0))
            yield piece
            at += len(piece)
            if at >= end or not piece:
                return


def _count_lines(path: str, but_last: int) -> Tuple[int, int]:
    offset = max(os.path.getsize(path) - but_last, 0) if os.path.exists(path) else 0
    if not offset:
        return 0, 0
    lines = at = 0
    for chunk in files.read_chunks(path):
        lines += chunk.count(b"\n", 0, offset - at)
        at += len(chunk)
        if at >= offset:
            break
    return offset, lines
