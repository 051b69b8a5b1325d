"""This module reads a pod's output in the background, and applies the log stream in it to the mirror."""

import atexit
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from ...remote.pod import log_stream
from .mirror import Mirror, PodRecord

_MAX_CHUNKS_HELD = 1000


class Tail:
    """A `Tail` reads a stream of bytes in a thread, and hands it out as whole lines."""

    def __init__(self, chunks: Iterable[bytes], stop: Callable[[], None] = lambda: None) -> None:
        self._stop = stop
        self._chunks: deque[bytes] = deque()
        self._partial = b""
        self._received_at = time.monotonic()
        self._thread = threading.Thread(target=self._read, args=[chunks], daemon=True)
        self._thread.start()
        # Exit handlers run last to first, so this precedes that of an SDK, which fails on a read that still waits.
        atexit.register(self.stop)

    def stop(self) -> None:
        """Stop reading."""
        atexit.unregister(self.stop)
        self._stop()

    @property
    def is_exhausted(self) -> bool:
        """Tell whether the stream has ended and all its data has been taken."""
        return not self._thread.is_alive() and not self._chunks

    @property
    def idle_seconds(self) -> float:
        """This is the number of seconds since data last arrived, or 0 while some is unread."""
        return 0.0 if self._chunks else time.monotonic() - self._received_at

    def lines(self) -> list[bytes]:
        """Return the whole lines that have arrived since the last call."""
        data = b"".join(self._chunks.popleft() for _ in range(len(self._chunks)))
        *lines, self._partial = (self._partial + data).split(b"\n")
        return lines

    def _read(self, chunks: Iterable[bytes]) -> None:
        with contextlib.suppress(Exception):  # A stream that breaks is reopened, or its content is read from storage.
            for chunk in chunks:
                while len(self._chunks) >= _MAX_CHUNKS_HELD:
                    time.sleep(0.02)
                self._chunks.append(chunk)
                self._received_at = time.monotonic()


def apply(mirror: Mirror, pod_record: PodRecord, pod: str, lines: list[bytes], fill_gap: Callable[[], bool]) -> None:
    """Apply the log stream's lines to the mirror, and keep the last line of other output in the record.

    When the line numbers show a gap, `fill_gap` tries to get what is missing, and tells whether it did.
    """
    for line in lines:
        if parsed := log_stream.from_line(line):
            number, chunk = parsed
            last = pod_record.lines.get(pod, 0)
            if number > last + 1 and not pod_record.has_gaps:
                pod_record.has_gaps = not fill_gap()
            if number > last:
                mirror.apply(chunk, pod_record)
                pod_record.lines[pod] = number
        elif line.strip() and log_stream.MARK not in line and len(line) < 1000:
            pod_record.last_words = line.decode(errors="replace").strip()
