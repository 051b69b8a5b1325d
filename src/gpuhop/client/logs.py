"""Copy tasks' logs to a stream as they grow."""

import re
from collections.abc import Callable

from ..formats import paths
from ..formats.files import Json
from .folder import JobFolder

Write = Callable[[bytes], None]

_TAIL_BYTES = 16 * 1024
_LONGEST_HELD_LINE = 1 << 16
_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)?)?")


class LogCopier:
    """Copies one log. With a prefix it goes by whole lines, so that several logs can share a stream."""

    def __init__(self, folder: JobFolder, name: str, write: Write, prefix: bytes = b"") -> None:
        self._folder = folder
        self._name = name
        self._write = write
        self._prefix = prefix
        self._offset = 0
        self._held = b""

    def copy(self) -> None:
        for chunk in self._folder.chunks(self._name, self._offset):
            self._offset += len(chunk)
            if not self._prefix:
                self._write(chunk)
                continue
            *lines, self._held = (self._held + chunk).split(b"\n")
            if len(self._held) > _LONGEST_HELD_LINE:
                lines, self._held = [*lines, self._held], b""
            self._write(b"".join(self._prefix + line + b"\n" for line in lines))

    def finish(self) -> None:
        self.copy()
        if self._held:
            self._write(self._prefix + self._held + b"\n")
            self._held = b""


class LogStream:
    """Follows the logs that journal events announce."""

    def __init__(self, folder: JobFolder, write: Write, prefixed: bool, only_task: int | None = None) -> None:
        self._folder = folder
        self._write = write
        self._prefixed = prefixed
        self._only_task = only_task
        self._open: dict[int, LogCopier] = {}

    def open(self, task: int, attempt: int) -> None:
        self.close(task)
        prefix = f"[{task}] ".encode() if self._prefixed else b""
        self._open[task] = LogCopier(self._folder, paths.task_log(task, attempt), self._write, prefix)

    def close(self, task: int) -> None:
        if task in self._open:
            self._open.pop(task).finish()

    def on_event(self, event: Json) -> None:
        if event["event"] == "started" and self._only_task in (None, event["task"]):
            self.open(event["task"], event["attempt"])
        elif event["event"] == "ended":
            self.close(event["task"])

    def copy(self) -> None:
        for copier in self._open.values():
            copier.copy()

    def finish(self) -> None:
        for task in list(self._open):
            self.close(task)


def last_lines(folder: JobFolder, name: str, most: int) -> list[str]:
    """As a terminal would have left them: without colours, and progress bars in their final state."""
    text = _ESCAPE.sub("", folder.read(name, -_TAIL_BYTES, _TAIL_BYTES).decode(errors="replace"))
    lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    return [line for line in lines if line.strip()][-most:]
