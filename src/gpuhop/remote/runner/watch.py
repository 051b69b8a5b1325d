"""The runner reads tasks' metrics as they are printed, for a search, --stop-on-nan, --task-idle and --per-gpu auto."""

import itertools
import os
import time
from collections import Counter, defaultdict
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from ..jobdir import paths
from ..jobdir.spec import Settings
from ..metrics import logger_files, names
from ..metrics.curve import Curve
from ..metrics.divergence import LossCheck
from ..metrics.log import Log
from ..metrics.logger_files import LOG, File, LoggerFiles
from ..metrics.names import Pairs
from ..metrics.steps import StepCount, Steps
from ..search import asha
from ..system import formatting
from ..system.causes import Cause
from ..system.loop import Loop

_POLL_SECONDS = 0.08
_FILES_POLL_SECONDS = 2.0
_RECORDS_PER_POLL = 2000
_BYTES_PER_POLL = 1 << 16  # So that a task which floods its log does not hold up the others.
_BYTES_FOR_STEPS = 1 << 13  # A counter tells how far a task has come without the lines before it.
_PATIENCE_SECONDS = 10.0  # Before a task that reports other metrics, and not the objective, is pointed out.
_LONGEST_PATIENCE_SECONDS = 120.0  # The same, for one that reports next to nothing.
_REPEATS_OF_A_METRIC = 3  # A setting is printed once or twice.
_NAMES_KEPT = 200
_PROGRESS_REPORTS_PER_AGE = 200


class Callbacks(NamedTuple):
    """These are what a `TaskWatch` tells its owner."""

    failed: Callable[[Cause, str], None]  # With a reason. At most once.
    broke: Callable[[str], None]  # With what to tell the user. At most once.
    reached_rung: Callable[[int, float], None] = lambda reports, value: None
    lacks_objective: Callable[[List[str]], None] = lambda reported: None  # At most once.
    progressed: Callable[[Steps], None] = lambda steps: None  # For --per-gpu auto.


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
        self._step_count = StepCount() if settings.per_gpu_auto else None
        self._steps: Optional[Steps] = None
        self._log = Log(self._logs[0], settings.pattern, self._step_count.add_line if self._step_count else None)
        self._log_has_steps = False
        self._files = LoggerFiles(self._out)
        self._asha = asha.of_settings(settings)
        self._losses = LossCheck()
        self._curves: Dict[str, Curve] = defaultdict(lambda: Curve(settings.objective or ""))  # By kind of source.
        self._last: Dict[str, float] = {}  # The objective's last value in this attempt, likewise.
        self._judged_by: Optional[str] = None  # The first kind that reports it, since a script may log it twice.
        self._seen: "Counter[str]" = Counter()
        self._began = self._active_at = self._files_read_at = self._progressed_at = time.monotonic()
        self._unread_records: Optional[Iterator[Tuple[File, Pairs]]] = None
        self._is_last_read_of_files = False
        self._size = 0
        self._has_said_what_it_lacks = False
        self._is_broken = False
        self.cause: Optional[Cause] = None
        # A task that goes on from a checkpoint also goes on with its count of reports.
        earlier = range(attempt) if self._asha else ()
        self._earlier_logs = [Log(f"{folder}/{paths.task_log(task, each)}", settings.pattern) for each in earlier]
        for file, pairs in self._files.read() if self._reads_metrics else ():
            if attempt:
                self._curves[file.kind].add(pairs, file.path)
        for curve in self._curves.values():
            curve.restart()

    @property
    def value(self) -> Optional[float]:
        """This is the last value of the objective. As in a report, a logger's file outranks the log."""
        return self._last[max(self._last, key=logger_files.PRECEDENCE.index)] if self._last else None

    @property
    def _reads_metrics(self) -> bool:
        return self._reads_every_value or bool(self._step_count)

    @property
    def _reads_every_value(self) -> bool:
        return bool(self._settings.objective or self._settings.stop_on_nan)

    def poll(self, has_ended: bool = False) -> bool:
        """Read what is new, and tell whether that was all."""
        try:
            return self._is_broken or self._read(has_ended)
        except OSError:  # Such as a stale handle on NFS. The next poll tries again.
            return True
        except Exception as error:  # Nothing that a task prints may take the runner down, and the other tasks with it.
            self._is_broken = True
            self._callbacks.broke(f"its metrics can no longer be read: {error!r}")
            return True

    def say_what_it_lacks(self) -> None:
        """Tell the owner which metrics the task reports, unless the objective is among them."""
        if self._settings.objective and not self._last and not self._has_said_what_it_lacks:
            self._has_said_what_it_lacks = True
            self._callbacks.lacks_objective([name for name, _ in self._seen.most_common()])

    def _read(self, has_ended: bool) -> bool:
        now = time.monotonic()
        if self._settings.task_idle and not has_ended:
            self._check_for_output(now, self._settings.task_idle)
        if not self._reads_metrics:
            return True
        if not self._read_earlier_logs():
            return False
        if self._step_count and not self._reads_every_value and self._log.skip_to_tail(_BYTES_FOR_STEPS):
            self._step_count.has_every_line = False
        for pairs in self._log.read(_BYTES_PER_POLL, has_ended):
            self._take(LOG, self._log.path, pairs)
        if self._step_count and self._step_count.steps and not self._steps:
            self._log_has_steps = True
        if not (self._log.is_at_end and self._read_files(now, has_ended)):
            return False
        self._report_progress(now, has_ended)
        if not self._last and self._has_had_its_time(now - self._began):
            self.say_what_it_lacks()
        return True

    def _report_progress(self, now: float, has_ended: bool) -> None:
        """Tell the owner of new steps. It times them by their arrival, so a report is never made late."""
        steps = self._step_count.steps if self._step_count else None
        is_new, self._steps = steps != self._steps, steps
        is_due = now - self._progressed_at >= (now - self._began) / _PROGRESS_REPORTS_PER_AGE
        if steps and (has_ended or (is_new and is_due)):
            self._progressed_at = now
            self._callbacks.progressed(steps)

    def _read_earlier_logs(self) -> bool:
        """Read some more of the logs of earlier attempts, and tell whether all have been read."""
        if self._earlier_logs:
            log = self._earlier_logs[0]
            for pairs in log.read(_BYTES_PER_POLL, has_ended=True):
                self._curves[LOG].add(pairs, log.path)
            if log.is_at_end:
                del self._earlier_logs[0]
        return not self._earlier_logs

    def _read_files(self, now: float, has_ended: bool) -> bool:
        """Read some more of the logger files if they are due, and tell whether nothing is left to read."""
        if self._unread_records is None:
            lacks_objective = self._settings.objective and self._judged_by != LOG
            are_needed = self._settings.stop_on_nan or lacks_objective or (self._step_count and not self._log_has_steps)
            is_due = are_needed and now - self._files_read_at >= _FILES_POLL_SECONDS
            if not (self._reads_every_value if has_ended else is_due):
                return True
            self._files_read_at, self._is_last_read_of_files = now, has_ended
            self._unread_records = self._files.read(has_ended)
        records = list(itertools.islice(self._unread_records, _RECORDS_PER_POLL))
        for file, pairs in records:
            self._take(file.kind, file.path, pairs)
        if len(records) < _RECORDS_PER_POLL:
            self._unread_records = None
        return self._unread_records is None and self._is_last_read_of_files == has_ended

    def _has_had_its_time(self, seconds: float) -> bool:
        if seconds < _PATIENCE_SECONDS:
            return False
        return seconds > _LONGEST_PATIENCE_SECONDS or max(self._seen.values(), default=0) >= _REPEATS_OF_A_METRIC

    def _take(self, source: str, path: str, pairs: Pairs) -> None:
        if self._step_count:
            self._step_count.add_metrics(source, pairs)
        if self._settings.stop_on_nan:
            self._losses.add(pairs)
            if self._losses.fault:
                name, value = self._losses.fault
                self._fail(Cause.DIVERGED, f"its {name} is {value}")
        if not self._settings.objective or self.cause:
            return
        curve = self._curves[source]
        if curve.add(pairs, path):
            self._last[source], self._judged_by = curve.values[-1], self._judged_by or source
            if source == self._judged_by and self._asha and self._asha.is_rung(len(curve.values)):
                self._callbacks.reached_rung(len(curve.values), curve.values[-1])
        elif not self._last and len(self._seen) < _NAMES_KEPT:
            self._seen.update(name for name, _ in pairs if not names.counter_kind(name))

    def _check_for_output(self, now: float, limit: float) -> None:
        """Fail the task if it has neither printed nor written to its output folder for that long."""
        size = sum(os.path.getsize(log) for log in self._logs if os.path.exists(log))
        if size != self._size:
            self._size, self._active_at = size, now
        elif now - self._active_at >= limit and not self.cause:
            self._active_at = now - (time.time() - logger_files.last_written(self._out))
            if now - self._active_at >= limit:
                self._fail(Cause.TASK_IDLE, formatting.idle_task(limit))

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
