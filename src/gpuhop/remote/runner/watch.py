"""The runner reads tasks' metrics as they are printed, for --prune, --sampler, --stop-on-nan and --task-idle."""

import os
import time
from collections import Counter
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence

from ..jobdir import paths
from ..jobdir.spec import Settings
from ..metrics import logger_files, names
from ..metrics.curve import Curve
from ..metrics.divergence import LossCheck
from ..metrics.log import Log
from ..metrics.logger_files import LoggerFiles
from ..metrics.names import Pairs
from ..search import asha
from ..system import formatting
from ..system.causes import Cause
from ..system.loop import Loop

_POLL_SECONDS = 0.08
_FILES_POLL_SECONDS = 2.0
_BYTES_PER_POLL = 1 << 18  # So that a task which floods its log does not hold up the others.
_PATIENCE_SECONDS = 10.0  # Before a task that reports other metrics, and not the objective, is pointed out.
_LONGEST_PATIENCE_SECONDS = 120.0  # The same, for one that reports next to nothing.
_REPEATS_OF_A_METRIC = 3  # A setting is printed once or twice.
_NAMES_KEPT = 200
_LOG = "log"


class Callbacks(NamedTuple):
    """These are what a `TaskWatch` tells its owner."""

    failed: Callable[[Cause, str], None]  # With a reason. At most once.
    reached_rung: Callable[[int, float], None] = lambda reports, value: None
    lacks_objective: Callable[[List[str]], None] = lambda reported: None  # At most once.


class TaskWatch:
    """A watch follows the log and the logger files of one attempt of a task, and reads each byte once."""

    def __init__(
        self, folder: str, settings: Settings, task: int, attempt: int, logs: Sequence[str], callbacks: Callbacks
    ) -> None:
        """Begin before the task does. Metrics come from the first of `logs`, and any of them shows that it is alive."""
        self._settings = settings
        self._callbacks = callbacks
        self._logs = [f"{folder}/{log}" for log in logs]
        self._out = f"{folder}/{paths.OUT}/{task}"
        self._log = Log(self._logs[0], settings.pattern)
        self._files = LoggerFiles(self._out)
        self._asha = asha.of_settings(settings)
        self._losses = LossCheck()
        self._curve = Curve(settings.objective or "")
        self._source: Optional[str] = None  # The first that reports the objective, since a script may log it twice.
        self._seen: "Counter[str]" = Counter()
        self._began = self._active_at = self._files_read_at = time.monotonic()
        self._size = 0
        self._has_said_what_it_lacks = False
        self.value: Optional[float] = None  # The last one of the objective.
        self.cause: Optional[Cause] = None
        # A task that goes on from a checkpoint also goes on with its count of reports.
        earlier = range(attempt) if self._asha else ()
        self._earlier_logs = [Log(f"{folder}/{paths.task_log(task, each)}", settings.pattern) for each in earlier]
        for file, pairs in self._files.read():
            if attempt and self._source in (None, file.kind) and self._curve.add(pairs, file.path):
                self._source = file.kind
        self._curve.restart()

    def poll(self, has_ended: bool = False) -> bool:
        """Read what is new, and tell whether that was all."""
        now = time.monotonic()
        if self._settings.task_idle and not has_ended:
            self._check_for_output(now, self._settings.task_idle)
        if not (self._settings.objective or self._settings.stop_on_nan):
            return True
        if not self._read_earlier_logs():
            return False
        for pairs in self._log.read(_BYTES_PER_POLL, has_ended):
            self._take(_LOG, self._log.path, pairs)
        if not self._log.is_at_end:
            return False
        if (has_ended or now - self._files_read_at >= _FILES_POLL_SECONDS) and self._needs_files():
            self._files_read_at = now
            for file, pairs in self._files.read(has_ended):
                self._take(file.kind, file.path, pairs)
        if self._settings.objective and self._source is None and self._has_had_its_time(now - self._began):
            self.say_what_it_lacks()
        return True

    def say_what_it_lacks(self) -> None:
        """Tell the owner which metrics the task reports, unless the objective is among them."""
        if self._settings.objective and self._source is None and not self._has_said_what_it_lacks:
            self._has_said_what_it_lacks = True
            self._callbacks.lacks_objective([name for name, _ in self._seen.most_common()])

    def _read_earlier_logs(self) -> bool:
        """Read some more of the logs of earlier attempts, and tell whether all have been read."""
        if self._earlier_logs:
            log = self._earlier_logs[0]
            for pairs in log.read(_BYTES_PER_POLL, has_ended=True):
                if self._source in (None, _LOG) and self._curve.add(pairs, log.path):
                    self._source = _LOG
            if log.is_at_end:
                del self._earlier_logs[0]
        return not self._earlier_logs

    def _needs_files(self) -> bool:
        return self._settings.stop_on_nan or self._source != _LOG

    def _has_had_its_time(self, seconds: float) -> bool:
        if seconds < _PATIENCE_SECONDS:
            return False
        return seconds > _LONGEST_PATIENCE_SECONDS or max(self._seen.values(), default=0) >= _REPEATS_OF_A_METRIC

    def _take(self, source: str, path: str, pairs: Pairs) -> None:
        if self._settings.stop_on_nan:
            self._losses.add(pairs)
            if self._losses.fault:
                name, value = self._losses.fault
                self._fail(Cause.DIVERGED, f"its {name} is {value}")
        if not self._settings.objective or self._source not in (None, source) or self.cause:
            return
        if self._curve.add(pairs, path):
            self._source, self.value = source, self._curve.values[-1]
            if self._asha and self._asha.is_rung(len(self._curve.values)):
                self._callbacks.reached_rung(len(self._curve.values), self.value)
        elif self._source is None and len(self._seen) < _NAMES_KEPT:
            self._seen.update(name for name, _ in pairs if not names.counter_kind(name))

    def _check_for_output(self, now: float, limit: float) -> None:
        """Fail the task if it has neither printed nor written to its output folder for that long."""
        size = sum(os.path.getsize(log) for log in self._logs if os.path.exists(log))
        if size != self._size:
            self._size, self._active_at = size, now
        elif now - self._active_at >= limit and not self.cause:
            self._active_at = now - (time.time() - logger_files.last_written(self._out))
            if now - self._active_at >= limit:
                self._fail(Cause.TASK_IDLE, f"it printed nothing for {formatting.duration(limit)} (--task-idle)")

    def _fail(self, cause: Cause, reason: str) -> None:
        if not self.cause:
            self.cause = cause
            self._callbacks.failed(cause, reason)


class Watches:
    """This polls the watches of a node's running tasks together, so that the runner wakes once for all."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._by_slot: Dict[int, TaskWatch] = {}

    def add(self, slot: int, watch: TaskWatch) -> None:
        if not self._by_slot:
            self._loop.after(_POLL_SECONDS, self._poll)
        self._by_slot[slot] = watch

    def finish(self, slot: int, done: Callable[[TaskWatch], None]) -> None:
        """Read the rest of what the task on a slot has written, now that it has ended. Then call `done`."""
        watch = self._by_slot.pop(slot)

        def read_on() -> None:
            if watch.poll(has_ended=True):
                done(watch)
            else:
                self._loop.after(0, read_on)

        read_on()

    def __contains__(self, slot: int) -> bool:
        return slot in self._by_slot

    def _poll(self) -> None:
        for watch in list(self._by_slot.values()):
            watch.poll()
        if self._by_slot:
            self._loop.after(_POLL_SECONDS, self._poll)
