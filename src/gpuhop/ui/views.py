"""A view shows a job's progress while it is followed."""

import time
from collections.abc import Callable

from ..jobs.handle import JobHandle
from ..jobs.logs import LogCopier, LogStream, Write
from ..jobs.observer import Observer
from ..model.status import Status
from ..remote.checks.findings import Finding
from ..remote.jobdir import paths
from ..remote.jobdir.journal import Counts
from ..remote.system.causes import Cause
from ..remote.system.files import Json, known_fields
from . import output
from .summary import FAILED_OUTCOMES, describe_ending

_EVERY_TASK_UP_TO = 200
_FAILURES_AS_THEY_COME = 50
_PROGRESS_SECONDS = 10.0


class View(Observer):
    """A `View` prints the runner's messages and the output of --setup. Subclasses show tasks as well."""

    def __init__(self, handle: JobHandle, write_setup: Write = output.write_error) -> None:
        self.handle = handle
        self.say: Callable[[str], None] = output.say
        self._write_setup = write_setup
        self._setup_logs: dict[str, LogCopier] = {}
        self._last_announced: tuple[str, str | None] | None = None

    def on_event(self, event: Json) -> None:
        start = event["start"]
        if event["event"] == "note":
            self.say(event["text"])
        elif event["event"] == "finding" and event["severity"] == "warning":
            self.say(f"warning: {known_fields(Finding, event).describe()}")
        elif event["event"] == "begin":
            self._setup_logs[start] = LogCopier(self.handle.store, paths.setup_log(start, 0), self._write_setup)
        elif event["event"] in ("started", "end") and start in self._setup_logs:
            self._setup_logs[start].finish()
            del self._setup_logs[start]
        if event["event"] == "end" and event.get("failed_node"):
            name = paths.setup_log(start, event["failed_node"])
            LogCopier(self.handle.store, name, self._write_setup).finish()

    def update(self, status: Status) -> None:
        """Copy any new output of --setup. This may read the job folder."""
        for copier in self._setup_logs.values():
            copier.copy()

    def announce_state(self, status: Status) -> None:
        """Print the job's state and reason if they have changed, unless it is starting or has ended."""
        now = (status.state, status.reason)
        if now == self._last_announced or status.has_ended or status.cause is Cause.STARTING:
            return
        if status.stage and status.state == "running":
            self.say(f"job {status.record.id}: {status.reason}")
        elif status.state != "running" or status.reason:
            self.say(f"job {status.record.id} is {status.state}: {status.reason}")
            if self._last_announced is None and status.state == "queued" and status.record.live_folder:
                self.say(
                    f"it will run the files in {status.record.live_folder} as they are then; --snapshot freezes them"
                )
        elif self._last_announced:
            self.say(f"job {status.record.id} is running")
        self._last_announced = now

    def close(self) -> None:
        """Leave the terminal as it was."""


class OutputView(View):
    """An `OutputView` also copies the job's output to stdout."""

    def __init__(self, handle: JobHandle) -> None:
        super().__init__(handle)
        self._logs = LogStream(handle.store, output.write, prefixed=False)

    def on_event(self, event: Json) -> None:
        super().on_event(event)
        self._logs.on_event(event)

    def update(self, status: Status) -> None:
        super().update(status)
        self._logs.copy()
        if status.has_ended:
            self._logs.finish()


class PlainView(View):
    """A `PlainView` prints a line for each task of a small sweep; for a large one, failures and periodic counts."""

    def __init__(self, handle: JobHandle) -> None:
        super().__init__(handle)
        self._failures = 0
        self._counts_printed_at = time.monotonic()
        self._printed_counts: Counts | None = None
        self._is_small = handle.record.total <= _EVERY_TASK_UP_TO

    def on_event(self, event: Json) -> None:
        super().on_event(event)
        if event["event"] != "ended" or event["outcome"] == "interrupted":
            return
        has_failed = event["outcome"] in FAILED_OUTCOMES
        if has_failed:
            self._failures += 1
        if self._is_small or (has_failed and self._failures <= _FAILURES_AS_THEY_COME):
            self.say(describe_ending(self.handle, event))

    def update(self, status: Status) -> None:
        super().update(status)
        is_due = time.monotonic() - self._counts_printed_at > _PROGRESS_SECONDS
        if is_due and not self._is_small and status.tasks != self._printed_counts and not status.has_ended:
            self._counts_printed_at, self._printed_counts = time.monotonic(), status.tasks
            self.say(status.tasks.describe())
