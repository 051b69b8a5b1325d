"""`gpuhop.Executor` is a `concurrent.futures.Executor` whose workers are the slots of one job."""

import atexit
import concurrent.futures
import functools
import itertools
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from typing import Any, ParamSpec, TypeVar, Unpack

from .. import backends
from ..features.map.calls import Call, Calls, Python, Unpicklable, Workers, check_options
from ..features.map.futures import CallFuture
from ..features.map.open_job import OpenJob
from ..jobs.handle import JobHandle
from ..model.options import Options, check_capabilities
from ..model.parsers import AUTO
from ..model.status import Status as _Status
from ..remote.jobdir.packing import MOST_TASKS
from ..remote.system.errors import GpuhopError, explain_any
from ..remote.system.files import Json
from ..ui import output
from ..ui.progress_line import ProgressLine
from . import jobs
from .context import as_a_command, open_job
from .keywords import MapOptions, check_most_calls, to_flags
from .status import JobFailed, Status, failure

Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")

_GPUS_OF_A_NODE = 8

_open_jobs: "weakref.WeakSet[OpenJob]" = weakref.WeakSet()


class Broken(JobFailed, BrokenExecutor):
    """The job of an `Executor` has ended or was lost, so it can make no more calls."""


class Executor(concurrent.futures.Executor):
    """An `Executor` makes calls in one job, which it submits at the first call and ends at shutdown.

    A worker stays on its slot between calls, and first runs `initializer(*initargs)`. It is replaced after
    `max_tasks_per_child` calls, if that is given. The other keywords are those of `map`.
    """

    _downloads_outputs = True

    def __init__(
        self,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        max_tasks_per_child: int | None = None,
        *,
        python: Python = None,
        progress: bool = False,
        **options: Unpack[MapOptions],
    ) -> None:
        if "max_workers" in options or isinstance(initializer, int):
            raise TypeError("an Executor takes no max_workers. Size it with `gpus` and `per_gpu`, or with `slots`")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        check_most_calls(max_tasks_per_child)
        self._options = options
        self._flags = {"warm": True, **to_flags("Executor", MapOptions, options)}
        self._progress = progress
        self._lock = threading.RLock()
        self._is_shut_down = False
        self._open_job: OpenJob | None = None
        self._workers = Workers(python, max_tasks_per_child, initializer and Call(initializer, tuple(initargs)))
        self.job: jobs.Job | None = None
        with as_a_command():
            target, resolved = backends.load_config().resolve("sweep", options.get("job"), self._flags)
            check_capabilities(resolved, backends.connect(target).kind.capabilities, target.name)
        check_options(resolved, max_tasks_per_child, takes_more=True)
        self._max_workers = _calls_to_keep_in_flight(resolved)  # Dask reads this.

    def __repr__(self) -> str:
        return f"<gpuhop.Executor {f'of job {self.job.id}' if self.job else 'with no job yet'}>"

    def submit(
        self, fn: Callable[Arguments, Value], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Value]:
        """Have a worker call `fn(*args, **kwargs)`, and return the future of that call."""
        return self._submit(Call(fn, args, kwargs))

    def map(
        self,
        fn: Callable[..., Value],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Value]:
        """Submit a call for each item, and yield the results in order. Leaving the loop cancels those not begun.

        With `buffersize`, only so many calls are submitted ahead of the loop. `chunksize` changes nothing.
        """
        if chunksize < 1 or (buffersize is not None and buffersize < 1):
            raise ValueError("chunksize and buffersize must be at least 1")
        deadline = None if timeout is None else time.monotonic() + timeout
        stored_function: Json = {}
        calls = (Call(fn, each, stored_function=stored_function) for each in zip(*iterables, strict=False))
        return self._results(deque(map(self._submit, itertools.islice(calls, buffersize))), calls, deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls, and end the job once it has made those that it has. Ctrl-C while waiting cancels it."""
        if self._open_job and self._open_job.is_inherited:
            return
        with self._lock:
            self._is_shut_down = True
        if self._open_job:
            self._open_job.close(cancel_futures)
            if wait:
                _wait(self._open_job)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._cancel_job()
        self.shutdown()

    def _cancel_job(self) -> None:
        if self._open_job:
            self._open_job.cancel()

    def _submit(self, call: Call) -> Future[Any]:
        if self._open_job and self._open_job.is_inherited:
            raise RuntimeError("an Executor takes calls only from its own process, and this is a fork of that")
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            try:
                return self._open_job.add(call) if self._open_job else self._start(call)
            except Unpicklable as error:
                failed: Future[Any] = Future()
                failed.set_exception(error.__cause__)
                return failed

    def _start(self, call: Call) -> Future[Any]:
        """Submit the job, with its first call."""
        with as_a_command():
            try:
                calls = Calls(self._workers)
            except Unpicklable as error:  # No call could be made.
                raise GpuhopError(str(error)) from error.__cause__
            calls.add(call)
        job = jobs.start_job("sweep", self._options, self._flags, functools.partial(calls.source, True))
        with open_job(job.id) as handle:
            view = ProgressLine(handle, self._progress)
            self._open_job = OpenJob(handle, calls, view, functools.partial(_broken, handle), self._downloads_outputs)
        self.job = job
        _open_jobs.add(self._open_job)
        weakref.finalize(self, self._open_job.close_soon).atexit = False
        return self._open_job.take_first_future()

    def _results(self, futures: deque[Future[Value]], more: Iterator[Call], deadline: float | None) -> Iterator[Value]:
        try:
            while futures:
                futures[0].exception(None if deadline is None else deadline - time.monotonic())
                futures.extend(map(self._submit, itertools.islice(more, 1)))
                yield futures.popleft().result()
        except BaseException as error:
            tasks = [future.task for future in futures if isinstance(future, CallFuture)]
            if self._open_job and isinstance(error, GeneratorExit):
                self._open_job.withdraw_soon(tasks)
            elif self._open_job:  # All at once, since each `cancel` is a round trip.
                self._open_job.withdraw(tasks)
            raise


def _calls_to_keep_in_flight(options: Options) -> int:
    """Return a number that is at least that of the job's slots, as far as its options tell it."""
    gpus = options["gpus"].number if "gpus" in options else _GPUS_OF_A_NODE
    per_gpu = MOST_TASKS if options.get("per-gpu") == AUTO else options.get("per-gpu", 1)
    per_node: int = max(options.get("slots", 0), gpus * per_gpu, os.cpu_count() or 1)
    nodes: int = options.get("nodes", 1)
    return per_node * nodes


def _broken(handle: JobHandle, cause: Exception | None, status: _Status) -> Broken:
    """Return the error for an executor whose job has ended or, with `cause`, cannot be used."""
    if cause is None:
        return Broken(str(failure(handle, status)), Status._of(status))
    error = Broken(f"job {handle.record.id} takes no more calls: {explain_any(cause)}", Status._of(status))
    error.__cause__ = cause.__cause__ or cause
    return error


def _wait(job: OpenJob) -> None:
    try:
        job.wait()
    except KeyboardInterrupt:
        output.say(f"cancelling job {job.id}")
        job.cancel()
        job.wait()
        raise


@atexit.register
def _shut_down_all() -> None:
    """Wait for the calls of executors that were not shut down, as the standard pools do. After Ctrl-C, cancel them."""
    own = [job for job in _open_jobs if not job.is_inherited]
    for job in own:
        if getattr(sys, "last_type", None) is KeyboardInterrupt:
            job.cancel()
        job.close()
    for job in own:
        _wait(job)
