"""This is the source's end of a copy. `protocol.py` has the messages."""

import hashlib
import itertools
import os
import stat
from typing import IO, Callable, Iterator, List, Optional, Tuple

from ..system import login, wire
from ..system.errors import GpuhopError
from . import protocol
from .protocol import CHUNK_BYTES, DROPPED, END_OF_FOLDER, FILE, FOLDER, LINK, SAME, Entry, Piece, Want

_BATCH_ENTRIES = 2000

Miss = Callable[[str, str], None]  # Takes a name, and why it is left out.


@wire.endpoint
def send(reader: IO[bytes], writer: IO[bytes], path: str, expands: bool, measures: bool) -> None:
    """Describe the source, and send it once the client has answered. With `measures`, send its total size first."""
    path = login.expand(path) if expands else path
    top = os.path.realpath(path)
    if not os.path.exists(top):
        raise GpuhopError(f"{path} does not exist")
    is_folder = os.path.isdir(top)
    if not is_folder and not os.path.isfile(top):
        raise GpuhopError(f"{path} is neither a file nor a folder")
    wire.write(writer, protocol.Source(path, top, is_folder, protocol.identity(top)))
    wire.read(reader)
    if measures:
        wire.write(writer, protocol.Total(_size(_walk(top, lambda name, why: None))))
    outbox = _Outbox(writer)
    entries = _walk(top, outbox.miss)
    for listing in iter(lambda: list(itertools.islice(entries, _BATCH_ENTRIES)), []):
        wire.write(writer, protocol.Listing(listing))
        wants = wire.read(reader).wants
        outbox.done += _size(iter(listing)) - _size(listing[want[0]] for want in wants)
        for want in wants:
            _send_or_drop(outbox, top, listing[want[0]], want)
        outbox.flush()
    wire.write(writer, protocol.End())
    wire.read(reader)  # Some transports drop the last output of a program that has ended.


def _size(entries: Iterator[Entry]) -> int:
    return sum(entry[2] for entry in entries if entry[0] == FILE)


def _walk(top: str, miss: Miss) -> Iterator[Entry]:
    """Yield the entries under `top`, depth first, without holding any folder's whole list in memory."""
    stack: List[Tuple[Optional[Entry], Iterator[str]]] = [(None, iter([""]))]
    while stack:
        end, names = stack[-1]
        for name in names:
            try:
                info = os.lstat(top + name)
                time, mode = info.st_mtime_ns, info.st_mode
                if stat.S_ISREG(mode):
                    yield FILE, name, info.st_size, time, mode
                elif stat.S_ISLNK(mode):
                    yield LINK, name, os.readlink(top + name), time, mode
                elif stat.S_ISDIR(mode):
                    stack.append(((END_OF_FOLDER, name, 0, time, mode), _names(name, os.scandir(top + name))))
                    yield FOLDER, name, 0, time, mode
                    break
                else:
                    miss(name, "it is a socket, a pipe or a device")
            except OSError as error:
                miss(name, f"it cannot be read: {error.strerror}")
        else:
            stack.pop()
            if end:
                yield end


def _names(folder: str, listing: Iterator["os.DirEntry[str]"]) -> Iterator[str]:
    return (f"{folder}/{each.name}" for each in listing if not protocol.PART.match(each.name))


class _Outbox:
    """An outbox gathers pieces of files into messages of about `CHUNK_BYTES`."""

    def __init__(self, writer: IO[bytes]) -> None:
        self.done = 0  # Bytes that were sent, or need not be.
        self._writer = writer
        self._pieces: List[Piece] = []
        self._chunks: List[bytes] = []
        self._size = 0

    def add(self, index: int, offset: int, chunk: bytes, ending: Optional[Tuple[str, int, int]]) -> None:
        self._pieces.append((index, offset, len(chunk), ending))
        self._chunks.append(chunk)
        self._size += len(chunk)
        self.done += len(chunk)
        if self._size >= CHUNK_BYTES:
            self.flush()

    def flush(self) -> None:
        wire.write(self._writer, protocol.Contents(self._pieces, b"".join(self._chunks), self.done))
        self._pieces, self._chunks, self._size = [], [], 0

    def miss(self, name: str, why: str) -> None:
        wire.write(self._writer, protocol.Missed([(name, why)]))


def _send_or_drop(outbox: _Outbox, top: str, entry: Entry, want: Want) -> None:
    """Send a file or, if it is unreadable or changes meanwhile, tell the receiver to drop it."""
    try:
        fd = os.open(top + entry[1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if _send_file(outbox, fd, want):
                return
        finally:
            os.close(fd)
        why = "it changed while it was read"
    except OSError as error:
        why = f"it cannot be read: {error.strerror}"
    outbox.add(want[0], 0, b"", (DROPPED, 0, 0))
    outbox.miss(entry[1], why)


def _send_file(outbox: _Outbox, fd: int, want: Want) -> bool:
    """Send what the receiver lacks of a file. Return False if the file changed meanwhile."""
    index, whole_checksum, offset, part_checksum = want
    before = os.fstat(fd)
    size, time = before.st_size, before.st_mtime_ns
    if whole_checksum and protocol.checksum(fd, size).hexdigest() == whole_checksum:
        outbox.done += size
        outbox.add(index, 0, b"", (SAME, time, before.st_mode))
        return True
    digest = protocol.checksum(fd, offset)
    if offset and digest.hexdigest() != part_checksum:
        digest, offset = hashlib.sha256(), 0
    outbox.done += offset
    while True:
        chunk = os.pread(fd, min(CHUNK_BYTES, max(size - offset, 0)), offset)
        digest.update(chunk)
        if not chunk or offset + len(chunk) == size:
            break
        outbox.add(index, offset, chunk, None)
        offset += len(chunk)
    after = os.fstat(fd)
    if (offset + len(chunk), after.st_size, after.st_mtime_ns) != (size, size, time):
        return False
    outbox.add(index, offset, chunk, (digest.hexdigest(), time, before.st_mode))
    return True
