"""`gpuhop.map` calls a function on many items in one job, and iterates over the results."""

import atexit
import functools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar, Unpack

from ..features.map.calls import Call, Calls, Python, Workers
from ..model import grid
from ..remote.jobdir import outputs
from ..remote.system.errors import GpuhopError
from ..remote.system.files import Json
from ..ui import output
from . import jobs
from .context import as_a_command, open_job
from .keywords import MapOptions, check_most_calls, to_flags
from .results import follow_results
from .status import JobFailed, error_of

Value = TypeVar("Value")


class Results(Generic[Value]):
    """`Results` is an iterator over what the calls return. Its `job` is None if there were no calls."""

    def __init__(self, job: jobs.Job | None, total: int, values: Generator[Value, None, None]) -> None:
        self.job = job
        self._total = total
        self._values = values
        self._delivered = 0
        self._is_closed = job is None
        if job:
            atexit.register(self._at_exit)

    def __len__(self) -> int:
        return self._total

    def __next__(self) -> Value:
        if self._is_closed and self._delivered < self._total:
            raise GpuhopError(f"this loop was left early, which cancelled its job. {self.job}.results() has what ended")
        try:
            value = next(self._values)
        except StopIteration:
            self._finish()
            raise
        except BaseException:
            self._close()
            raise
        self._delivered += 1
        return value

    def __iter__(self) -> Iterator[Value]:
        """Yield the remaining results. Leaving the loop drops this generator, and closing it cancels the job."""
        try:
            yield from (next(self) for _ in range(self._delivered, self._total))
            self._finish()
        finally:
            self._close()

    def _at_exit(self) -> None:
        """Cancel the job if its results were being read, or after a Ctrl-C. Otherwise leave it running."""
        if self._delivered or getattr(sys, "last_type", None) is KeyboardInterrupt:
            self._close()
        else:
            output.say(f"the job goes on. For its results: {self.job}.results()")

    def _finish(self) -> None:
        """End a loop that ran to its end. Like the command, fail if the job's kept files could not be fetched."""
        if failure := self._close():
            raise failure

    def _close(self) -> JobFailed | None:
        """End the job, only once. Return an error if it succeeded but its kept files could not be fetched."""
        if self._is_closed or self.job is None:
            return None
        self._is_closed = True
        atexit.unregister(self._at_exit)
        self._values.close()
        try:
            return _finish_job(self.job, has_all=self._delivered == self._total)
        except GpuhopError as error:  # It must not hide the exception that ended the loop.
            output.warn(f"{error}\nJob {self.job.id} may still run. To stop it: gpuhop cancel {self.job.id}")
            return None


def map(
    function: Callable[..., Value],
    /,
    *iterables: Iterable[Any],
    ordered: bool = True,
    return_exceptions: bool = False,
    python: Python = None,
    progress: bool = True,
    max_tasks_per_child: int | None = 1,
    **options: Unpack[MapOptions],
) -> Results[Value]:
    """Call `function` on each item in one job, and yield the results.

    A call's exception is raised here, or with `return_exceptions` yielded. With `ordered=False`, results come as they
    finish. `python` is the command that runs the calls. Leaving the loop early, or Ctrl-C, cancels the job.
    Each call has a process of its own, unless `max_tasks_per_child` is larger, or None for no limit.
    """
    if not callable(function) or not iterables:
        raise TypeError("map() takes a function, and what to call it on")
    flags = {"warm": True, **to_flags("map", MapOptions, options)}
    check_most_calls(max_tasks_per_child)
    calls = Calls(Workers(python, max_tasks_per_child))
    stored_function: Json = {}
    for arguments in zip(*iterables, strict=False):
        with as_a_command():
            calls.add(Call(function, arguments, stored_function=stored_function))
        grid.check_total(calls.total)
    if not calls.total:
        return Results(None, 0, (value for value in list[Value]()))
    job = jobs.start_job("sweep", options, flags, functools.partial(calls.source, False))
    return Results(job, calls.total, follow_results(job.id, ordered, return_exceptions, progress))


def _finish_job(job: jobs.Job, has_all: bool) -> JobFailed | None:
    """Cancel the job if results are outstanding, wait for its end, and download its kept files.

    With all its results delivered, a job is about to end by itself. Return an error only if it succeeded and the
    download failed.
    """
    with open_job(job.id) as handle:
        if not has_all and not handle.status().has_ended:
            output.say(f"cancelling job {job.id}")
            handle.request_cancel()
        for status in handle.watch():
            if status.is_unreadable:
                raise GpuhopError(status.reason)
        if has_all:
            handle.store.call(outputs.record_results_fetched)
        finished = handle.finish(status)
        return error_of(handle, finished) if status.state == "succeeded" else None
