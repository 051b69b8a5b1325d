"""`gpuhop.map` shows its progress as one line that is written over, which a notebook can show too."""

import contextlib
import sys
import time

from ..jobs.handle import JobHandle
from ..model.status import Status
from ..remote.system import formatting
from . import output, views

_BAR_WIDTH = 24
_FRAME_SECONDS = 0.2


class ProgressLine(views.View):
    """A `ProgressLine` redraws one line in place, and keeps the latest `status` for its caller."""

    status: Status

    def __init__(self, handle: JobHandle, is_wanted: bool) -> None:
        super().__init__(handle)
        self.say = self._say
        self._is_shown = is_wanted and (sys.stderr.isatty() or output.is_in_notebook())
        self._line = ""
        self._drawn_at = 0.0

    def update(self, status: Status) -> None:
        self.status = status
        if not status.is_unreadable:
            super().update(status)
        self.announce_state(status)
        is_due = (
            not (status.tasks.pending or status.tasks.running)
            or status.has_ended
            or time.monotonic() - self._drawn_at > _FRAME_SECONDS
        )
        if self._is_shown and is_due and status.seconds is not None and not status.stage:
            self._drawn_at, tasks = time.monotonic(), status.tasks
            done = tasks.done + tasks.failed
            filled = _BAR_WIDTH * done // tasks.total
            left = status.seconds * (tasks.total - done) / done if done and not status.has_ended else 0
            eta = f", about {formatting.duration(round(left) or 1)} left" if left else ""
            self._draw(f"[{'#' * filled}{'-' * (_BAR_WIDTH - filled)}] {tasks.describe()}{eta}")

    def close(self) -> None:
        if self._line:
            self._line = ""
            with contextlib.suppress(ValueError):
                output.write_error(b"\n")

    def _say(self, message: str) -> None:
        self.close()
        output.say(message)

    def _draw(self, line: str) -> None:
        if line != self._line:
            output.write_error(f"\r{line:<{len(self._line)}}".encode())
        self._line = line
