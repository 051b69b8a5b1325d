"""The relay serves an `Executor` where its job folder is. It stores new calls, and reports what becomes of them.

All that it passes on is in the folder first, so a new relay goes on where a lost one left off.
"""

import contextlib
import os
import select
import socket
import threading
import time
from typing import IO, Dict, Iterator, List, NamedTuple, Optional, Union

from ..attach import local_socket
from ..attach.mux import in_background
from ..jobdir import calls, file_access, paths, reading, starts
from ..jobdir.call_progress import Location
from ..jobdir.journal import JournalParser
from ..system import files, wire
from ..system.backoff import pause_after
from ..system.files import Json
from .server import run_stream

_PING_SECONDS = 0.9  # Just under the longest wait, so that every wait ends with one.
_LISTING_SECONDS = 1.0
_CLOSING_SECONDS = 10.0
_MESSAGE_BYTES = 1 << 18
_LOG_TAIL_BYTES = 4096


class Cursor(NamedTuple):
    """A cursor says up to where the journals have been reported."""

    start: str = ""
    offset: int = 0


class CallBytes(NamedTuple):
    """The client sends the bytes of `calls.bin` in parts."""

    offset: int
    data: bytes
    commits: bool  # Whether the runner may read up to its end.


class Ended(NamedTuple):
    """A call has ended for good."""

    task: int
    state: str
    exit_code: Optional[int]
    cause: Optional[str]
    result: bytes  # What follows any `ResultPiece`. Empty if it left none.
    log_tail: bytes = b""  # Only if it left none.


class ResultPiece(NamedTuple):
    """This is the next piece of a large result, which is that of the first call in the next `News` that has ended."""

    data: bytes


class News(NamedTuple):
    """This says what has happened since the last such message. One is sent every second, also if nothing has."""

    cursor: Cursor
    started: List[int]
    ended: List[Ended]
    cancelled: List[int]
    size_for_next_runner: int = (
        0  # If no runner is at work: the size of `calls.bin`, all of which the next one reads first.
    )


Message = Union[News, ResultPiece]


class Follower:
    """A follower reads a job's journals, and the results that they point to."""

    def __init__(self, folder: str, cursor: Cursor, late_seconds: float) -> None:
        """`late_seconds` is how long a result may take to show here."""
        if not file_access.is_private(folder):
            raise file_access.not_private(folder)
        self._folder = folder
        self._cursor = cursor
        self._late_seconds = late_seconds
        self._runner: Optional[socket.socket] = None
        self._tried_start = ""
        self._runner_lock = threading.Lock()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._is_closed = False

    def follow(self) -> Iterator[Message]:
        """Yield messages until `close` is called."""
        active_at = sent_at = listed_at = 0.0
        unread = 0
        with self._woken, self._waker:
            while not self._is_closed:
                before, now = (self._cursor, unread), time.monotonic()
                if unread or not self._cursor.start or now - listed_at >= _LISTING_SECONDS:
                    listed_at, unread = now, self._unread_size()
                    yield from self.read_all()
                else:
                    yield from self._read_journal()
                self._connect_to_runner()
                if (self._cursor, unread) != before:
                    active_at = now
                if unread != before[1] or now - sent_at > _PING_SECONDS:
                    sent_at = now
                    yield News(self._cursor, [], [], [], unread)
                if self._wait(_LISTING_SECONDS if self._runner else pause_after(now - active_at)):
                    active_at = time.monotonic()
        self._disconnect_from_runner()

    def read_all(self) -> Iterator[Message]:
        """Yield the messages for all that is in the journals now."""
        names = starts.list_starts(self._folder)
        if self._cursor.start:
            yield from self._read_journal()
        for name in names:
            if not self._cursor.start or paths.parse_start(name) > paths.parse_start(self._cursor.start):
                self._disconnect_from_runner()
                self._cursor = Cursor(name, 0)
                yield from self._read_journal()

    def announce_calls(self) -> None:
        """Have the runner, or else this follower, look at `calls.bin` now."""
        with self._runner_lock, contextlib.suppress(OSError):  # A socket that is full has woken it already.
            (self._runner or self._waker).send(b"!")

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError):
            self._waker.send(b"!")

    def _wait(self, seconds: float) -> bool:
        """Wait until the runner or the client has news, and tell whether one of them has."""
        poller = select.poll()
        sockets = {each.fileno(): each for each in (self._woken, self._runner) if each}
        for fd in sockets:
            poller.register(fd, select.POLLIN)
        ready = poller.poll(1000 * seconds)
        for fd, _ in ready:
            data = b""
            with contextlib.suppress(ConnectionError):
                data = sockets[fd].recv(1 << 16)
            if not data:
                self._disconnect_from_runner()
        return bool(ready)

    def _connect_to_runner(self) -> None:
        """Connect to the runner's socket, if it is on this host."""
        if self._cursor.start == self._tried_start:
            return
        address = starts.read_optional(f"{self._folder}/{paths.wake_address(self._cursor.start)}")
        if address is None:
            return
        self._tried_start = self._cursor.start
        if local_socket.is_here(address["socket"]):
            with contextlib.suppress(OSError):
                connection = local_socket.connect(address["socket"])
                connection.setblocking(False)
                self._runner = connection
                self._waker.send(b"!")  # For what it wrote before it knew of us.

    def _disconnect_from_runner(self) -> None:
        with self._runner_lock:
            if self._runner:
                self._runner.close()
            self._runner = None

    def _unread_size(self) -> int:
        """Return the size of `calls.bin` if no runner is at work after that has been read, and otherwise 0."""
        with open(f"{self._folder}/{paths.CALLS}", "rb", buffering=0) as file:
            size = calls.committed_size(file.fileno())
        names = starts.list_starts(self._folder)
        return size if not names or starts.has_ended(self._folder, names[-1]) else 0

    def _read_journal(self) -> Iterator[Message]:
        """Yield the messages for the new whole lines of the current journal."""
        start, offset = self._cursor
        partial = b""
        for piece in reading.pieces_of(f"{self._folder}/{paths.journal(start)}", offset):
            written, hole, _ = piece.partition(b"\0")  # NFS may show zeros where a write has yet to arrive.
            lines, newline, partial = (partial + written).rpartition(b"\n")
            if newline:
                offset += len(lines) + 1
                yield from self._report(JournalParser().feed(lines + newline), Cursor(start, offset))
            if hole:
                return

    def _report(self, events: Iterator[Json], cursor_after: Cursor) -> Iterator[Message]:
        """Yield the messages for some events. Only the last moves the cursor."""
        news, size = News(self._cursor, [], [], []), 0
        late_until = time.monotonic() + self._late_seconds
        visible: Dict[str, int] = {}  # The size of each file of results.
        for event in events:
            if event["event"] == "started":
                news.started.append(event["task"])
            elif event["event"] in ("calls", "changed"):
                news.cancelled.extend(event.get("withdrawn") or event.get("cancelled") or ())
            elif event["event"] == "ended" and not event.get("retry") and event["outcome"] != "interrupted":
                location = self._visible_result(event, visible, late_until)
                if size and location and size + location.size > _MESSAGE_BYTES:
                    yield news
                    news, size = News(self._cursor, [], [], []), 0
                result = b""
                for piece in self._pieces(location):
                    if result:
                        yield ResultPiece(result)
                    result = piece
                tail = b"" if result else self._log_tail(event)
                news.ended.append(
                    Ended(event["task"], event["outcome"], event["code"], event.get("cause"), result, tail)
                )
                size += location.size if location else 1 + len(tail)
        self._cursor = cursor_after
        yield news._replace(cursor=cursor_after)

    def _visible_result(self, event: Json, visible: Dict[str, int], late_until: float) -> Optional[Location]:
        """Return the location of a call's result once it can be read here, or None if it never can."""
        if "result" not in event:
            return None
        location = Location(*event["result"])
        while visible.get(location.name, 0) < location.offset + location.size:
            visible[location.name] = reading.size_of(f"{self._folder}/{location.name}")
            if visible[location.name] < location.offset + location.size:
                if time.monotonic() > late_until:
                    return None
                time.sleep(0.1)
        return location

    def _pieces(self, location: Optional[Location]) -> Iterator[bytes]:
        if location:
            yield from reading.pieces_of(f"{self._folder}/{location.name}", location.offset, location.size)

    def _log_tail(self, event: Json) -> bytes:
        log = paths.task_log(event["task"], event["attempt"])
        return b"".join(reading.pieces_of(f"{self._folder}/{log}", -_LOG_TAIL_BYTES))


@wire.endpoint
def read_rest(folder: str, cursor: Cursor, late_seconds: float) -> Iterator[Message]:
    """Yield the remaining messages of a job that has ended."""
    yield from Follower(folder, cursor, late_seconds).read_all()


@wire.endpoint
def relay(reader: IO[bytes], writer: IO[bytes], folder: str, cursor: Cursor, late_seconds: float) -> None:
    """Answer with the committed size of `calls.bin`. Then store the bytes that come, and send messages meanwhile."""
    if not os.path.exists(f"{folder}/{paths.CALLS}"):  # The pod has yet to unpack the job, and the client tries again.
        return
    follower = Follower(folder, cursor, late_seconds)

    def send_messages() -> None:
        for message in follower.follow():
            wire.write(writer, message)

    def report() -> None:
        with contextlib.suppress(OSError, ValueError):  # The client has gone.
            run_stream(send_messages, writer)

    with open(f"{folder}/{paths.CALLS}", "r+b", buffering=0) as file:
        wire.write(writer, calls.committed_size(file.fileno()))
        reporter = in_background(report)
        try:
            _store_parts(reader, file.fileno(), follower)
        finally:
            follower.close()
            reporter.join(_CLOSING_SECONDS)  # An error of this thread's must not land inside a message.


def _store_parts(reader: IO[bytes], fd: int, follower: Follower) -> None:
    """Write the parts that arrive until the client hangs up."""
    while True:
        try:
            part = wire.read(reader)
        except (EOFError, ConnectionError):
            return
        files.write_at(fd, part.data, part.offset)
        end = part.offset + len(part.data)
        if part.commits and end > calls.committed_size(fd):  # A relay that was given up may be behind a new one.
            calls.commit(fd, end)
            follower.announce_calls()
