"""This module reads and unpickles the results of a `map`, as its calls end."""

import itertools
import time
from collections import deque
from collections.abc import Iterator

from ...backends.store import JobStore
from ...jobs.handle import JobHandle
from ...jobs.logs import last_lines
from ...jobs.observer import Observer
from ...model.status import Status
from ...remote.jobdir import calls, paths, reading
from ...remote.jobdir.journal import CANCELLED, FAILURES, SUCCEEDED
from ...remote.jobdir.reading import Part
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import Unreachable
from .outcomes import LOG_LINES, CallOutcome, Ending, check_is_private, outcome_of
from .outcomes import CallFailed as CallFailed  # Pickles of earlier releases look for these two here.
from .outcomes import RemoteTraceback as RemoteTraceback

_BATCH = 20_000
_LONGEST_ATTEMPT_LINE = 20
_ENDED = (SUCCEEDED, CANCELLED, *FAILURES)


class Collector(Observer):
    """A `Collector` follows a `map` job and reads its results in batches. It passes progress on to `observer`."""

    def __init__(self, handle: JobHandle, ordered: bool, observer: Observer) -> None:
        if not handle.job.tasks.get("is_map"):
            raise GpuhopError(
                f"job {handle.record.id} is no `map` or `Executor`, so it has no results. Try its logs, or fetch"
            )
        self._handle = handle
        check_is_private(handle.store)
        self._ledger = handle.progress.ledger
        self._ordered = ordered
        self._observer = observer
        self._is_delivered = bytearray()
        self._ended_tasks: deque[int] = deque()
        self.delivered = 0

    def on_event(self, event: Json) -> None:
        if event["event"] == "ended" and not self._ordered:
            self._ended_tasks.append(event["task"])
        elif event["event"] in ("changed", "calls") and not self._ordered:
            self._ended_tasks.extend(event.get("cancelled") or event.get("withdrawn") or ())
        self._observer.on_event(event)

    def collect(self) -> Iterator[CallOutcome]:
        """Yield one outcome for each call, also for the calls that the job ended without."""
        for number, status in enumerate(self._handle.follow(self)):
            self._observer.update(status)
            self._is_delivered += bytes(self._ledger.total - len(self._is_delivered))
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
        for _ in range(self._handle.record.total - self.delivered):
            self.delivered += 1
            yield CallOutcome(is_unfinished=True)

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
            check_is_private(store)
        states, attempts = self._ledger.states, self._ledger.attempts
        failed = [
            task
            for task in batch
            if states[task] in FAILURES or (states[task] == SUCCEEDED and task not in with_result)
        ]
        logs = [paths.task_log(task, attempts[task] - 1) for task in failed]
        tails = dict(zip(failed, last_lines(store, logs, LOG_LINES), strict=True))
        contents = source.read_all([with_result[task] for task in batch if task in with_result])
        for task in batch:
            yield (
                task,
                self._outcome(task, b"".join(next(contents)) if task in with_result else b"", tails.get(task, [])),
            )

    def _await_results(self, batch: list[int], status: Status, source: JobStore) -> tuple[list[int], dict[int, Part]]:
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
        """Tell whether a call ended in a way that leaves a result."""
        if calls.settings_of(self._handle.job):
            return self._ledger.calls.result(task) is not None
        has_run_to_its_end = self._ledger.states[task] in (SUCCEEDED, *FAILURES)
        return has_run_to_its_end and self._ledger.status(task, 0.0).exit_code in (0, calls.RAISED_EXIT)

    def _with_result(self, batch: list[int], store: JobStore) -> dict[int, Part]:
        """Return where the result of each call's last attempt is, for those whose result can be read."""
        if calls.settings_of(self._handle.job) is None:
            return self._with_first_release_result(batch, store)
        located = {task: location for task in batch if (location := self._ledger.calls.result(task))}
        names = list({location.name for location in located.values()})
        sizes = dict(zip(names, store.call(reading.sizes, names), strict=True))
        return {task: each for task, each in located.items() if each.offset + each.size <= sizes[each.name]}

    def _with_first_release_result(self, batch: list[int], store: JobStore) -> dict[int, Part]:
        names = list(map(calls.first_release_result, batch))
        lines = store.call(reading.first_lines, names, _LONGEST_ATTEMPT_LINE)
        return {
            task: (name, 0)
            for task, name, line in zip(batch, names, lines, strict=True)
            if line == b"%d\n" % (self._ledger.attempts[task] - 1)
        }

    def _outcome(self, task: int, result: bytes, log_tail: list[str]) -> CallOutcome:
        if self._ledger.states[task] not in _ENDED:
            return CallOutcome(is_unfinished=True)
        status = self._ledger.status(task, 0.0)
        return outcome_of(
            Ending(self._handle.record.id, task, status.state, status.exit_code, status.cause, log_tail), result
        )
