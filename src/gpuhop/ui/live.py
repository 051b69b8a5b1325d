"""This module draws the live view of a sweep on a terminal."""

import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..features.report.standings import Standings
from ..jobs.handle import JobHandle
from ..jobs.logs import last_lines
from ..model.status import Status
from ..remote.jobdir import paths
from ..remote.system import formatting
from ..remote.system.files import Json
from . import output
from .summary import FAILED_OUTCOMES, describe_ending, packing_found
from .views import View

_FRAME_SECONDS = 0.2
_LINES_AROUND_TASKS = 10
_METRICS_SECONDS = 1.0
_METRICS_SHARE = 0.02  # Of the time, so that reading them does not slow a sweep of short tasks.


class LiveView(View):
    """A `LiveView` redraws a progress bar, the tasks that run on each device, and the latest failure."""

    def __init__(self, handle: JobHandle) -> None:
        super().__init__(handle)
        self._console = Console(stderr=True, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self.say = lambda message: self._console.print(Text(f"gpuhop: {output.one_line(message)}"), soft_wrap=True)
        self._places: dict[int, list[str]] = {}
        self._labels: dict[int, str] = {}
        self._latest_failure: Json | None = None
        self._failure_text = ""
        self._finished = 0
        self._busy_seconds = 0.0
        self._drawn_at = 0.0
        self._standings = Standings(handle)
        self._standings_due_at = time.monotonic() + _METRICS_SECONDS

    def on_event(self, event: Json) -> None:
        super().on_event(event)
        if event["event"] == "devices":
            self._places[event["shard"]] = event["places"]
        elif event["event"] == "ended" and event["outcome"] != "interrupted" and "crowded" not in event:
            self._finished += 1
            self._busy_seconds += event["seconds"]
            if event["outcome"] in FAILED_OUTCOMES:
                self._latest_failure = event
                self._failure_text = describe_ending(self.handle, event)

    def update(self, status: Status) -> None:
        super().update(status)
        # Until there are devices, the terminal is left to the output of --setup.
        if any(self._places.values()) and time.monotonic() - self._drawn_at > _FRAME_SECONDS and not status.has_ended:
            self._drawn_at = time.monotonic()
            self._update_standings(status)
            self._live.start()
            self._live.update(self._render(status), refresh=True)

    def close(self) -> None:
        self._live.stop()

    def _update_standings(self, status: Status) -> None:
        began = time.monotonic()
        if began >= self._standings_due_at:
            self._standings.update(status)
            self._standings_due_at = began + max((time.monotonic() - began) / _METRICS_SHARE, _METRICS_SECONDS)

    def _render(self, status: Status) -> RenderableType:
        tasks = status.tasks
        bar = Table.grid(padding=(0, 2))
        timing = f"{formatting.duration(round(status.seconds or 0))} so far{self._time_left(status)}"
        bar.add_row(ProgressBar(tasks.total, tasks.done + tasks.failed, width=36), Text(timing))
        parts: list[RenderableType] = [Text(tasks.describe(), "bold"), bar, self._render_places()]
        parts += [_line(f"--per-gpu auto: {line}", "cyan") for line in packing_found(self.handle, status)]
        if best := self._standings.describe_best():
            parts.append(_line(f"best so far: {best}", "green"))
        if failure := self._latest_failure:
            log = paths.task_log(failure["task"], failure["attempt"])
            parts.append(_line(f"latest failure: {self._failure_text}", "red"))
            parts += [_line(f"  | {line}", "dim") for line in last_lines(self.handle.store, [log], 1)[0]]
        return Group(*parts)

    def _render_places(self) -> RenderableType:
        """Return a line for each running task and each idle device, cut to the terminal's height."""
        ledger, now = self.handle.progress.ledger, time.time()
        self._labels = {
            task: self._labels.get(task) or output.task_label(self.handle.tasks[task])
            for task in sorted(ledger.running)
        }
        rows: dict[str, list[str]] = {place: [] for places in self._places.values() for place in places}
        progress = {task: self._standings.progress(task) for task in self._labels}
        progress_width = max(map(len, progress.values()), default=0)
        for number, label in self._labels.items():
            if progress_width:
                label = f"{progress[number]:<{progress_width}}  {label}"
            task = ledger.status(number, now)
            row = (
                f"task {number:<{len(str(ledger.total))}}  {formatting.duration(round(task.seconds or 0)):>6}  {label}"
            )
            rows.setdefault(task.place, []).append(row)
        width = max(map(len, rows), default=0)
        lines = [f"  {place:<{width}}  {row}" for place, running in rows.items() for row in running or ["idle"]]
        max_lines = max(self._console.height - _LINES_AROUND_TASKS, 2)
        if len(lines) > max_lines:
            lines[max_lines - 1 :] = [f"  and {len(lines) - max_lines + 1} more"]
        return Group(*map(_line, lines))

    def _time_left(self, status: Status) -> str:
        """Return a clause that estimates the time left from the mean task time, or "" if there is no estimate."""
        running = self.handle.progress.ledger.running
        if not self._finished or not running:
            return ""
        mean, now = self._busy_seconds / self._finished, time.time()
        remaining = [max(0.0, mean - (now - began)) for began in running.values()]
        seconds = max((status.tasks.pending * mean + sum(remaining)) / len(running), *remaining)
        return f", about {formatting.duration(max(1, round(seconds)))} left"


def _line(text: str, style: str = "") -> Text:
    return Text(output.one_line(text), style, no_wrap=True, overflow="ellipsis")
