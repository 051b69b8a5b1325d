"""A `Connection` keeps an `Executor` in touch with its job folder, through any number of lost links."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from ...backends.store import JobStore
from ...jobs.handle import JobHandle
from ...model.status import Status
from ...remote.host import call_relay
from ...remote.host.call_relay import CallBytes, Cursor, Message, News
from ...remote.system.backoff import Backoff
from ...transport import LoginFailed, Unreachable
from .call_file import CallFile
from .links import Link, LocalLink, RelayLink
from .outcomes import check_is_private

_PART_BYTES = 1 << 18
_SILENCE_SECONDS = 40.0  # Then a link is given up.

# Takes some news, and the pieces that come before its first result.
Receiver = Callable[[News, list[bytes]], None]


class Connection:
    """This sends what is appended to a `CallFile`, and passes the job's news on from a thread of its own."""

    def __init__(
        self,
        handle: JobHandle,
        file: CallFile,
        receive: Receiver,
        beat: Callable[[], None],
        fail: Callable[[Exception], object],
    ) -> None:
        """`beat` is called at every sign of life from the other side, and `fail` with a fault that ends the link."""
        self._store = handle.store
        self._late_seconds = handle.backend.late_file_seconds
        self._file = file
        self._receive = receive
        self._beat = beat
        self._fail = fail
        self._cursor = Cursor()
        self._link: Link | None = None
        self._sending = threading.Lock()
        self._position = 0  # How much of the file the present link has.
        self._readable_size = file.size  # How much of it a runner may have seen.
        self._least_commit = 0  # No runner is to see anything new unless it sees all up to here.
        self._requests: queue.SimpleQueue[JobStore | None] = queue.SimpleQueue()
        self._is_down = threading.Event()
        self._is_down.set()
        self._has_tried = threading.Event()
        self._is_wanted = False
        self._heard_at = self._next_try_at = 0.0
        self._backoff = Backoff(0.2, 10.0, factor=2)
        threading.Thread(target=self._serve, name="gpuhop-connection", daemon=True).start()

    @property
    def is_up(self) -> bool:
        return self._link is not None

    def open(self) -> None:
        """Connect for the first time, if the job folder can be reached before the job runs."""
        if not self._store.is_mirror:
            self._request(self._store)
            self._has_tried.wait()

    def keep_up(self, status: Status) -> None:
        """Connect again if the link is lost, and give up one that has gone silent."""
        link, now = self._link, time.monotonic()
        if isinstance(link, RelayLink) and now - self._heard_at > _SILENCE_SECONDS:
            link.close()
        if self._is_down.is_set() and now >= self._next_try_at and not status.is_unreadable:
            live = None if status.stage and self._store.is_mirror else self._store.live()
            if live:
                self._request(live)

    def send(self) -> None:
        """Send what has been appended. While the link is down, that waits for the next."""
        with self._sending:
            self._send_rest()

    def send_if_idle(self) -> None:
        """Send what has been appended, unless another thread is sending."""
        if self._sending.acquire(blocking=False):
            try:
                self._send_rest()
            finally:
                self._sending.release()

    @contextlib.contextmanager
    def unsent(self) -> Iterator[int | None]:
        """Yield the offset beyond which no runner can have read the file, or None if the link is up.

        What the block appends will reach the runner together with all that.
        """
        with self._sending:
            yield None if self._link else self._readable_size
            if not self._link:
                self._least_commit = self._file.size

    def mark_readable(self) -> None:
        """Record that a pod may have been given the whole file, in its archive."""
        if self._store.is_mirror:
            self._readable_size = self._file.size

    def drop(self) -> None:
        """Close the link, and wait until its last message has been passed on."""
        self._is_wanted = False
        if link := self._link:
            link.close()
        self._is_down.wait()

    def read_rest(self) -> None:
        """Pass on the remaining news of a job that has ended."""
        self.drop()
        self._store.gather(None)
        check_is_private(self._store)
        self._pass_on(self._store.iterate(call_relay.read_rest, self._cursor, self._late_seconds))

    def close(self) -> None:
        self.drop()
        self._requests.put(None)

    def _request(self, store: JobStore) -> None:
        self._is_wanted = True
        self._is_down.clear()
        self._requests.put(store)

    def _serve(self) -> None:
        while store := self._requests.get():
            try:
                self._use_link(store)
            except LoginFailed as error:
                self._fail(error)
            except Unreachable:
                pass
            except Exception as error:  # Whatever it is, the futures must end.
                self._fail(error)
            self._next_try_at = time.monotonic() + self._backoff.next_pause()
            self._has_tried.set()
            self._is_down.set()

    def _use_link(self, store: JobStore) -> None:
        """Open a link, send what the job folder lacks, and pass on its messages until it ends."""
        link: Link = (LocalLink if store.transport.is_local else RelayLink)(store, self._cursor, self._late_seconds)
        try:
            with self._sending:
                self._heard_at = time.monotonic()
                self._link, self._position = link, link.stored or 0
                self._readable_size = max(self._readable_size, self._position)
            self._has_tried.set()
            if self._is_wanted:
                self.send()
                self._pass_on(link.messages())
        finally:
            self._link = None
            link.close()

    def _send_rest(self) -> None:
        link = self._link
        with contextlib.suppress(Unreachable):
            while link and self._position < self._file.size:
                size = self._file.size - self._position
                data = b""
                if link.stored is not None:
                    size = min(size, _PART_BYTES)
                    data = os.pread(self._file.file.fileno(), size, self._position)
                end = self._position + size
                self._readable_size = max(self._readable_size, end)
                link.send(CallBytes(self._position, data, commits=end >= self._least_commit))
                self._position = end
                if size == _PART_BYTES:  # The pipe drains, although this thread may be the one that would read.
                    self._heard_at = time.monotonic()

    def _pass_on(self, messages: Iterable[Message]) -> None:
        pieces: list[bytes] = []
        for message in messages:
            self._heard_at = time.monotonic()
            self._backoff.reset()
            if isinstance(message, News):
                self._receive(message, pieces)
                self._cursor = message.cursor
                if message.ended:
                    pieces = []
            else:
                pieces.append(message.data)
            self._beat()
