"""`map`."""

import atexit
import contextlib
import functools
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, Unpack

from ..cli import foreground
from ..features.map.pickling import Calls
from ..features.map.results import Collector
from ..jobs.handle import JobHandle
from ..model.status import Status
from ..remote.system import formatting
from ..remote.system.errors import GpuhopError
from ..ui import output, summary, views
from . import jobs
from .keywords import MapOptions, Path, to_flags

Value = TypeVar("Value")
_BAR_WIDTH = 24
_FRAME_SECONDS = 0.2


class Results(Generic[Value]):
    """An iterator over what the calls return. `job` is None if there were no calls."""

    def __init__(self, job: jobs.Job | None, total: int, values: Generator[Value, None, None]) -> None:
        self.job = job
        self._total = total
        self._values = values
        self._delivered = 0
        self._is_left = job is None
        if job:
            atexit.register(self._at_exit)

    def __len__(self) -> int:
        return self._total

    def __next__(self) -> Value:
        if self._is_left and self._delivered < self._total:
            raise GpuhopError(f"this loop was left early, which cancelled its job. {self.job}.results() has what ended")
        try:
            value = next(self._values)
        except StopIteration:
            self._finish()
            raise
        except BaseException:
            self._leave()
            raise
        self._delivered += 1
        return value

    def __iter__(self) -> Iterator[Value]:
        """Leaving the loop drops this generator, which closes it."""
        try:
            yield from (next(self) for _ in range(self._delivered, self._total))
            self._finish()
        finally:
            self._leave()

    def _at_exit(self) -> None:
        if self._delivered or getattr(sys, "last_type", None) is KeyboardInterrupt:
            self._leave()
        else:
            output.say(f"the job goes on. For its results: {self.job}.results()")

    def _finish(self) -> None:
        """A loop that runs to its end fails, as the command does, if the job's kept files could not be fetched."""
        if failure := self._leave():
            raise failure

    def _leave(self) -> jobs.JobFailed | None:
        if self._is_left or self.job is None:
            return None
        self._is_left = True
        atexit.unregister(self._at_exit)
        self._values.close()
        try:
            return _see_out(self.job, has_all=self._delivered == self._total)
        except GpuhopError as error:  # It must not hide the exception that ended the loop.
            output.warn(f"{error}\nJob {self.job.id} may still run. To stop it: gpuhop cancel {self.job.id}")
            return None


def map(
    function: Callable[..., Value],
    /,
    *iterables: Iterable[Any],
    ordered: bool = True,
    return_exceptions: bool = False,
    python: Path | Sequence[str] | None = None,
    progress: bool = True,
    **options: Unpack[MapOptions],
) -> Results[Value]:
    """Call `function` on each item in one job, each call in a process of its own, and yield the results.

    A call's exception is raised here, or with `return_exceptions` yielded. With `ordered=False`, results come as they
    finish. `python` is the command that runs the calls. Leaving the loop early, or Ctrl-C, cancels the job.
    """
    if not callable(function) or not iterables:
        raise TypeError("map() takes a function, and what to call it on")
    flags = {"warm": True, **to_flags("map", MapOptions, options)}
    calls = Calls(function, zip(*iterables, strict=False))
    if not calls.total:
        return Results(None, 0, (value for value in list[Value]()))
    job = jobs.submit("sweep", options, flags, functools.partial(calls.source, python))
    return Results(job, calls.total, follow(job, ordered, return_exceptions, progress))


def follow(job: jobs.Job, ordered: bool, return_exceptions: bool, progress: bool) -> Generator[Any, None, None]:
    with jobs.opened(job.id) as handle:
        collector, view = Collector(handle, ordered), _Progress(handle, progress)
    outcomes, ending = collector.collect(view.on_event, view.update), None
    with contextlib.closing(view):
        while True:
            with jobs.as_a_command():
                outcome = next(outcomes, None)
            if outcome is None:
                return
            error = outcome.error
            if outcome.is_unfinished:
                error = ending = ending or jobs.failure(handle, view.status)
            # A job that ran no call has no results to stand among.
            is_yielded = return_exceptions and (error is not ending or any(handle.progress.ledger.attempts))
            if error is not None and not is_yielded:
                raise error
            yield outcome.value if error is None else error


def _see_out(job: jobs.Job, has_all: bool) -> jobs.JobFailed | None:
    """With all its results delivered, a job is about to end by itself."""
    with jobs.opened(job.id) as handle:
        if not has_all and not handle.status().has_ended:
            output.say(f"cancelling job {job.id}")
            handle.stop()
        for status in handle.watch(lambda event: None, lambda status: None):
            if status.is_unreadable:
                raise GpuhopError(status.reason)
        has_files = foreground.bring_home(handle, status)
        return None if has_files or status.state != "succeeded" else jobs.missing_files(status)


class _Progress(views.View):
    """One line that is written over, which a notebook can show too."""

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
        self.tell(status)
        is_due = (
            not (status.tasks["pending"] or status.tasks["running"])
            or status.has_ended
            or time.monotonic() - self._drawn_at > _FRAME_SECONDS
        )
        if self._is_shown and is_due and status.seconds is not None and not status.stage:
            self._drawn_at, tasks = time.monotonic(), status.tasks
            done = tasks["succeeded"] + tasks["failed"]
            filled = _BAR_WIDTH * done // tasks["total"]
            left = status.seconds * (tasks["total"] - done) / done if done and not status.has_ended else 0
            eta = f", about {formatting.duration(round(left) or 1)} left" * bool(left)
            self._draw(f"[{'#' * filled}{'-' * (_BAR_WIDTH - filled)}] {summary.describe_counts(tasks)}{eta}")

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
