"""These classes copy tasks' logs to a stream as they grow."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from ..backends.store import JobStore
from ..remote.jobdir import paths
from ..remote.jobdir.reading import Part
from ..remote.system.files import Json
from ..remote.system.formatting import without_escapes

Write = Callable[[bytes], None]

_TAIL_BYTES = 16 * 1024
_LONGEST_HELD_LINE = 1 << 16
_FRAME_SECONDS = 1.0
_MOST_CLOSING = 50_000  # Bounds the memory that the logs of a very large sweep take.


class LogCopier:
    """A `LogCopier` copies one log.

    Given a prefix, even an empty one, it writes whole lines, so that logs can share a stream.
    """

    def __init__(self, store: JobStore, name: str, write: Write, prefix: bytes | None = None) -> None:
        self._store = store
        self._name = name
        self._write = write
        self._prefix = prefix
        self._offset = 0
        self._partial_line = b""
        self._frame = b""
        self._next_frame_at = 0.0

    def copy(self) -> None:
        """Write what has been added to the log since the last call."""
        self.take(self._store.chunks(*self.unread))

    @property
    def unread(self) -> Part:
        return self._name, self._offset

    def take(self, chunks: Iterable[bytes]) -> None:
        """Write these chunks, which are the content of `unread`."""
        for chunk in chunks:
            self._offset += len(chunk)
            if self._prefix is None:
                self._write(chunk)
                continue
            lines, newline, self._partial_line = (self._partial_line + chunk).rpartition(b"\n")
            if len(self._partial_line) > _LONGEST_HELD_LINE:
                lines, newline, self._partial_line = lines + newline + self._partial_line, b"\n", b""
            if newline:
                self._write(self._prefix + lines.replace(b"\n", b"\n" + self._prefix) + b"\n")
            # A progress bar must not wait for its last frame.
            if not self._prefix and b"\r" in self._partial_line:
                frames, _, rest = self._partial_line.rpartition(b"\r")
                self._write(frames)
                self._partial_line = b"\r" + rest

    def show_progress(self) -> None:
        """Print the newest frame of a progress bar as a line of its own, since other logs share the stream."""
        if not self._prefix or b"\r" not in self._partial_line[:-1] or time.monotonic() < self._next_frame_at:
            return
        frame = self._partial_line.rstrip(b"\r").rpartition(b"\r")[2]
        if frame.strip() and frame != self._frame:
            self._frame, self._next_frame_at = frame, time.monotonic() + _FRAME_SECONDS
            self._partial_line = self._partial_line[max(self._partial_line.rfind(b"\r" + frame), 0) :]
            self._write(self._prefix + frame + b"\n")

    def finish(self) -> None:
        """Write the rest of the log, including a last line that has no newline."""
        self.copy()
        self.end_last_line()

    def end_last_line(self) -> None:
        if self._partial_line:
            self._write((self._prefix or b"") + self._partial_line + b"\n")
            self._partial_line = b""


class LogStream:
    """A `LogStream` follows the logs that journal events announce."""

    def __init__(
        self,
        store: JobStore,
        write: Write,
        prefixed: bool,
        only_task: int | None = None,
        only_member: int | None = None,
    ) -> None:
        self._store = store
        self._write = write
        self._prefixed = prefixed
        self._only_task = only_task
        self._only_member = only_member
        self._open: dict[int, list[LogCopier]] = {}
        self._closing: deque[LogCopier] = deque()

    def open(self, task: int, attempt: int, members: int) -> None:
        """Begin to follow the logs of one attempt of a task, one for each node or rank."""
        self.close(task)
        chosen = range(members) if self._only_member is None else [self._only_member]
        prefix = None
        if self._prefixed:
            prefix = f"[{task}] ".encode()
        elif len(chosen) > 1:
            prefix = b""
        logs = (paths.task_log(task, attempt, member) for member in chosen)
        self._open[task] = [LogCopier(self._store, log, self._write, prefix) for log in logs]

    def close(self, task: int) -> None:
        """Stop following a task's logs. The next `copy` writes the rest of them."""
        self._closing.extend(self._open.pop(task, []))
        if len(self._closing) >= _MOST_CLOSING:
            self.copy()

    def on_event(self, event: Json) -> None:
        if event["event"] == "started" and self._only_task in (None, event["task"]):
            self.open(event["task"], event["attempt"], event.get("members", 1))
        elif event["event"] == "ended" and len(self._open.get(event["task"], [])) == 1:  # Other pods may lag.
            self.close(event["task"])

    def copy(self) -> None:
        """Write what has been added to all the logs, in one round trip."""
        copiers = [*self._closing, *(copier for each in self._open.values() for copier in each)]
        for copier, chunks in zip(copiers, self._store.read_all([each.unread for each in copiers]), strict=True):
            copier.take(chunks)
            if self._closing:
                self._closing.popleft().end_last_line()
            else:
                copier.show_progress()

    def finish(self) -> None:
        for task in list(self._open):
            self.close(task)
        self.copy()


def last_lines(store: JobStore, names: Sequence[str], most: int) -> list[list[str]]:
    """Return each log's last lines, as `shown_lines` gives them."""
    return [shown_lines(b"".join(chunks), most) for chunks in store.read_all([(name, -_TAIL_BYTES) for name in names])]


def shown_lines(output: bytes, most: int) -> list[str]:
    """Return the last lines of some output as a terminal shows them: without colours, and with bars' last frames."""
    text = without_escapes(output.decode(errors="replace"))
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return [line for line in lines if line.strip()][-most:]
