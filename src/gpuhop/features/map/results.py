"""This module reads and unpickles the results of a `map`, as its calls end."""

import io
import itertools
import linecache
import pickle
import re
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...backends.store import JobStore
from ...jobs.handle import JobHandle
from ...jobs.logs import last_lines
from ...jobs.observer import Observer
from ...model.status import Status
from ...remote.jobdir import calls, paths, reading
from ...remote.jobdir.journal import CANCELLED, FAILURES, SUCCEEDED
from ...remote.jobdir.payloads import PACKAGE
from ...remote.system import files, formatting
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import Unreachable
from .pickling import sent_classes

_BATCH = 20_000
_LONGEST_ATTEMPT_LINE = 20
_LOG_LINES = 5
_ENDED = (SUCCEEDED, CANCELLED, *FAILURES)


class CallFailed(GpuhopError):
    """A call crashed, was cancelled, ran out of time or memory, or gave what could not be pickled or unpickled."""


class RemoteTraceback(Exception):
    """A `RemoteTraceback` holds the traceback of an exception raised in a job, as that exception's `__cause__`."""


class CallOutcome(NamedTuple):
    """A `CallOutcome` is a call's value or its error, or says that the job ended before the call did."""

    value: Any = None
    error: BaseException | None = None
    is_unfinished: bool = False


class Collector(Observer):
    """A `Collector` follows a `map` job and reads its results in batches. It passes progress on to `observer`."""

    def __init__(self, handle: JobHandle, ordered: bool, observer: Observer) -> None:
        if not handle.job.tasks.get("is_map"):
            raise GpuhopError(f"job {handle.record.id} is not a `map`, so it has no results. Try its logs, or fetch")
        self._handle = handle
        self._check_is_private()
        self._ledger = handle.progress.ledger
        self._ordered = ordered
        self._observer = observer
        self._is_delivered = bytearray(handle.record.total)
        self._ended_tasks: deque[int] = deque()
        self.delivered = 0

    def on_event(self, event: Json) -> None:
        if event["event"] == "ended" and not self._ordered:
            self._ended_tasks.append(event["task"])
        elif event["event"] == "changed" and not self._ordered:
            self._ended_tasks.extend(event["cancelled"])
        self._observer.on_event(event)

    def collect(self) -> Iterator[CallOutcome]:
        """Yield one outcome for each call, also for the calls that the job ended without."""
        for number, status in enumerate(self._handle.follow(self)):
            self._observer.update(status)
            if not self._ordered and (status.has_ended or not number):
                self._ended_tasks.extend(itertools.chain(*map(self._ledger.tasks_in, _ENDED)))
            while not status.is_unreadable and (batch := self._next_batch(status)):
                delivered_before = self.delivered
                try:
                    for task, outcome in self._read(batch, status):
                        self._is_delivered[task] = True
                        self.delivered += 1
                        yield outcome
                except Unreachable:
                    if status.has_ended and self.delivered == delivered_before:
                        raise
                if self.delivered == delivered_before:
                    break
        for _ in range(self._ledger.total - self.delivered):
            self.delivered += 1
            yield CallOutcome(is_unfinished=True)

    def _check_is_private(self) -> None:
        """Refuse a job folder that is not this user's alone, since unpickling can run code."""
        if not self._handle.store.is_private():
            raise GpuhopError(f"{self._handle.store.real_path} is not yours alone, so nothing in it is unpickled")

    def _next_batch(self, status: Status) -> list[int]:
        """Return the calls whose outcomes can be delivered next."""
        states = self._ledger.states
        if self._ordered:
            following = range(self.delivered, min(self.delivered + _BATCH, len(states)))
            return list(itertools.takewhile(lambda task: status.has_ended or states[task] in _ENDED, following))
        while self._ended_tasks and (
            self._is_delivered[self._ended_tasks[0]] or states[self._ended_tasks[0]] not in _ENDED
        ):
            self._ended_tasks.popleft()
        waiting = dict.fromkeys(itertools.islice(self._ended_tasks, _BATCH))
        return [task for task in waiting if states[task] in _ENDED and not self._is_delivered[task]]

    def _read(self, batch: list[int], status: Status) -> Iterator[tuple[int, CallOutcome]]:
        """Yield the batch's outcomes, as far as their results are visible yet. Only one result is held at a time."""
        store = self._handle.store
        source = (None if status.has_ended else store.live()) or store
        batch, with_result = self._await_results(batch, status, source)
        if store.is_mirror:  # Its real folder is known only as it is read.
            self._check_is_private()
        states, attempts = self._ledger.states, self._ledger.attempts
        failed = [
            task
            for task in batch
            if states[task] in FAILURES or (states[task] == SUCCEEDED and task not in with_result)
        ]
        logs = [paths.task_log(task, attempts[task] - 1) for task in failed]
        tails = dict(zip(failed, last_lines(store, logs, _LOG_LINES), strict=True))
        contents = source.read_all([(calls.result(task), 0) for task in batch if task in with_result])
        for task in batch:
            content = b"".join(next(contents)).partition(b"\n")[2] if task in with_result else None
            yield task, self._outcome(task, content, tails.get(task, []))

    def _await_results(self, batch: list[int], status: Status, source: JobStore) -> tuple[list[int], set[int]]:
        """Return the start of the batch that can be delivered now, and which of its calls have left a result."""
        with_result = self._with_result(batch, source)
        deadline = time.monotonic() + self._handle.backend.late_file_seconds

        def missing() -> list[int]:
            return [task for task in batch if task not in with_result and self._should_have_result(task)]

        if not status.has_ended:
            late = missing()
            return batch[: batch.index(late[0])] if late else batch, with_result
        if missing() and source.is_mirror:
            source.gather(None)
            with_result = self._with_result(batch, source)
        while any(self._ledger.states[task] == SUCCEEDED for task in missing()) and time.monotonic() < deadline:
            time.sleep(0.5)
            with_result = self._with_result(batch, source)
        return batch, with_result

    def _should_have_result(self, task: int) -> bool:
        """Tell whether a call ended in a way that leaves a result file."""
        has_run_to_its_end = self._ledger.states[task] in (SUCCEEDED, *FAILURES)
        return has_run_to_its_end and self._ledger.status(task, 0.0).exit_code in (0, calls.RAISED_EXIT)

    def _with_result(self, batch: list[int], store: JobStore) -> set[int]:
        """Return the calls that have a result file from their last attempt."""
        lines = store.call(reading.first_lines, list(map(calls.result, batch)), _LONGEST_ATTEMPT_LINE)
        return {
            task for task, line in zip(batch, lines, strict=True) if line == b"%d\n" % (self._ledger.attempts[task] - 1)
        }

    def _outcome(self, task: int, content: bytes | None, log_tail: list[str]) -> CallOutcome:
        """Unpickle a call's result into its value or its error."""
        if self._ledger.states[task] not in _ENDED:
            return CallOutcome(is_unfinished=True)
        if self._ledger.states[task] == CANCELLED:
            return CallOutcome(error=CallFailed(f"{self._name(task)} was cancelled"))
        stream = io.BytesIO(content or b"")
        header = files.unpack(stream.readline(), f"the result of call {task}") if content else {}
        if not content or (self._ledger.states[task] != SUCCEEDED and "error" not in header):
            return CallOutcome(error=self._crash(task, log_tail))
        try:
            value = _Unpickler(stream).load()
        except Exception as error:
            value, header = None, {"error": f"its result cannot be unpickled here: {error!r}", **header}
        if "error" not in header:
            return CallOutcome(value)
        raised = value if isinstance(value, BaseException) else CallFailed(f"{self._name(task)}: {header['error']}")
        if "traceback" in header:
            raised.__cause__ = RemoteTraceback(f"in {self._name(task)}\n{_with_source(header['traceback']).rstrip()}")
        return CallOutcome(error=raised)

    def _crash(self, task: int, log_tail: list[str]) -> CallFailed:
        """Return the error for a call that left no usable result, with the tail of its log."""
        status = self._ledger.status(task, 0.0)
        how = {"timeout": "reached its task_time", "oom": "ran out of memory", "succeeded": "left no result"}.get(
            status.state, f"crashed with {formatting.exit_code(status.exit_code or 0)}"
        )
        if status.cause:
            how = formatting.TASK_FAULTS[status.cause]
        return CallFailed("\n  | ".join([f"{self._name(task)} {how}", *log_tail]))

    def _name(self, task: int) -> str:
        return f"call {task} of job {self._handle.record.id}"


def _with_source(traceback: str) -> str:
    """Add source lines to a traceback, which the job cannot do for a script or a cell that only this machine has."""

    def add(frame: re.Match[str]) -> str:
        line = linecache.getline(frame[1], int(frame[2])).strip()
        return f"{frame[0]}    {line}\n" if line else frame[0]

    return re.sub(r'(?m)^  File "(.*)", line (\d+), in .*\n(?!    )', add, traceback)


class _Unpickler(pickle.Unpickler):
    """This unpickler maps the job's copy of cloudpickle to ours, and leaves this program's classes unchanged."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module.removeprefix(f"{PACKAGE}."), name)
        if name != "_class_setstate":
            return found
        # A class of this program's own must not get the job's copies of its methods.
        return lambda kind, state: kind if kind in sent_classes else found(kind, state)
