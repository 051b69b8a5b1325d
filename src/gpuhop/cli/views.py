"""Follow a job, and say how it ended."""

import itertools
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from ..client.job import JobHandle
from ..client.logs import LogCopier, LogStream, last_lines
from ..formats import paths, wording
from ..formats.files import Json
from ..formats.journal import FAILED, TIMEOUT, TaskStatus
from ..model.status import Status
from . import output

_EVERY_TASK_UP_TO = 200
_FAILURES_AS_THEY_COME = 50
_PROGRESS_SECONDS = 10.0
_FAILURES_IN_REPORT = 10
_LINES_PER_FAILURE = 5


class View:
    """Says what the runner has to say. Subclasses show tasks as well."""

    def __init__(self, handle: JobHandle) -> None:
        self.handle = handle
        self.say: Callable[[str], None] = output.say
        self.write_setup: Callable[[bytes], None] = output.write_error
        self._setup_logs: dict[str, LogCopier] = {}
        self._last_told: tuple[str, str | None] | None = None

    def on_event(self, event: Json) -> None:
        if event["event"] == "note":
            self.say(event["text"])
        elif event["event"] == "state" and event["state"] == "running":
            name = paths.setup_log(event["start"], 0)
            self._setup_logs[event["start"]] = LogCopier(self.handle.folder, name, lambda data: self.write_setup(data))
        elif event["event"] in ("devices", "end") and event["start"] in self._setup_logs:
            self._setup_logs.pop(event["start"]).finish()

    def update(self, status: Status) -> None:
        for copier in self._setup_logs.values():
            copier.copy()
        now = (status.state, status.reason)
        if now == self._last_told or status.has_ended or status.reason == "starting":
            return
        if status.state != "running":
            self.say(f"job {status.record.id} is {status.state}: {status.reason}")
            if self._last_told is None and status.state == "queued" and not self.handle.job.snapshot:
                self.say(
                    f"it will run the files in {self.handle.job.workdir} as they are then; --snapshot freezes them"
                )
        elif self._last_told:
            self.say(f"job {status.record.id} is running")
        self._last_told = now

    def close(self) -> None:
        """Leave the terminal as it was."""


class OutputView(View):
    def __init__(self, handle: JobHandle) -> None:
        super().__init__(handle)
        self._logs = LogStream(handle.folder, output.write, prefixed=False)

    def on_event(self, event: Json) -> None:
        super().on_event(event)
        self._logs.on_event(event)

    def update(self, status: Status) -> None:
        super().update(status)
        self._logs.copy()


class PlainView(View):
    """A line for each task of a small sweep; for a large one, failures and a count now and then."""

    def __init__(self, handle: JobHandle) -> None:
        super().__init__(handle)
        self._failures = 0
        self._told_at = time.monotonic()
        self._told: dict[str, int] = {}
        self._is_small = handle.record.total <= _EVERY_TASK_UP_TO

    def on_event(self, event: Json) -> None:
        super().on_event(event)
        if event["event"] != "ended" or event["outcome"] == "interrupted":
            return
        has_failed = event["outcome"] != "succeeded"
        self._failures += has_failed
        if self._is_small or (has_failed and self._failures <= _FAILURES_AS_THEY_COME):
            self.say(describe_ending(self.handle, event))

    def update(self, status: Status) -> None:
        super().update(status)
        is_due = time.monotonic() - self._told_at > _PROGRESS_SECONDS
        if is_due and not self._is_small and status.tasks != self._told and not status.has_ended:
            self._told_at, self._told = time.monotonic(), status.tasks
            self.say(describe_counts(status.tasks))


def describe_counts(tasks: dict[str, int]) -> str:
    parts = [f"{tasks[key]:,} {key}" for key in ("failed", "running", "pending") if tasks[key]]
    return ", ".join([f"{tasks['succeeded']:,} of {tasks['total']:,} succeeded", *parts])


def describe_ending(handle: JobHandle, event: Json) -> str:
    task = handle.progress.ledger.status(event["task"], 0.0)._replace(state=event["outcome"])
    return _describe_task(handle, task, ", and runs again" if event.get("retry") else "")


def _describe_task(handle: JobHandle, task: TaskStatus, remark: str = "") -> str:
    how = {"timeout": "timed out", "failed": f"failed with {wording.exit_code(task.exit_code or 0)}"}
    label = output.shorten(output.task_label(handle.tasks[task.task]), 120)
    when = f"after {wording.duration(task.seconds or 0)} on {task.place}"
    return f"task {task.task} {how.get(task.state, task.state)} {when}{remark}: {label}"


def follow(handle: JobHandle, show_output: bool) -> Status:
    view: View
    if handle.record.kind == "run":
        view = OutputView(handle) if show_output else View(handle)
    elif sys.stderr.isatty():
        from .live import LiveView

        view = LiveView(handle)
    else:
        view = PlainView(handle)
    try:
        for status in handle.watch(view.on_event):
            view.update(status)
    finally:
        view.close()
    return status


def glance(handle: JobHandle) -> Status:
    """Say what there is to say of a job that will not be followed."""
    view = View(handle)
    view.write_setup = lambda data: None
    status = next(handle.watch(view.on_event))
    view.update(status)
    if status.has_ended:
        output.say(_headline(status))
    return status


def conclude(handle: JobHandle, status: Status, as_json: bool) -> NoReturn:
    lines = [_headline(status)]
    if status.record.kind == "sweep" and status.starts:
        lines += _failures(handle, status)
    if status.state != "succeeded" and status.submission:
        job_id = status.record.id
        again = "run it again" if status.record.kind == "run" else "run the tasks that did not succeed"
        lines.append(f"To {again}: gpuhop resume {job_id}")
    output.say("\n".join(lines))
    if as_json:
        output.show_json(status.to_json())
    sys.exit(status.command_exit_code)


def _headline(status: Status) -> str:
    verb = {"timeout": "timed out", "lost": "is lost", "cancelled": "was cancelled"}.get(status.state, status.state)
    text = f"job {status.record.id} {verb}"
    if status.seconds is not None and status.state != "lost":
        text += f" after {wording.duration(status.seconds)}"
    if status.reason and status.reason != "cancelled by the user":
        text += f": {status.reason}"
    if status.record.kind == "sweep" and status.exit_code != 1:
        text += f" ({describe_counts(status.tasks)})"
    return text


def _failures(handle: JobHandle, status: Status) -> list[str]:
    ledger = handle.progress.ledger
    first = (itertools.islice(ledger.tasks_in(state), _FAILURES_IN_REPORT) for state in (FAILED, TIMEOUT))
    lines = []
    shown = sorted(itertools.chain(*first))[:_FAILURES_IN_REPORT]
    for number in shown:
        task = ledger.status(number, 0.0)
        lines.append("  " + _describe_task(handle, task))
        tail = last_lines(handle.folder, paths.task_log(number, task.attempts - 1), _LINES_PER_FAILURE)
        lines += ["    | " + output.shorten(output.one_line(line), 300) for line in tail]
    job_id = status.record.id
    if status.tasks["failed"] > len(shown):
        lines.append(f"  and {status.tasks['failed'] - len(shown):,} more: gpuhop status {job_id} --state failed")
    if shown:
        lines.append(f"To read a whole log: gpuhop logs {job_id} --task {shown[0]}")
    return lines
