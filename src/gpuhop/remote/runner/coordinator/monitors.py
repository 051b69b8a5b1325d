"""Monitors observe a start while it runs, and may end it early or change its result."""

import codecs
import contextlib
import os
import re
import time
from typing import Callable, List, NamedTuple, Optional

from ...jobdir import paths, prepared
from ...jobdir.result import Result
from ...jobdir.spec import Job, Settings
from ...jobdir.starts import Start
from ...system import formatting
from ...system.loop import Loop
from ..messages import UsageSample
from . import diagnostics
from .recorder import Recorder

_SMOKE_POLL_SECONDS = 0.1
_LONGEST_LINE = 1 << 16


class MonitorContext(NamedTuple):
    """This is what a monitor may use of the coordinator."""

    loop: Loop
    start: Start
    job: Job
    settings: Settings
    recorder: Recorder
    stop: Callable[[str, str], None]  # With a state and a reason.


class Monitor:
    """The coordinator calls these methods on each monitor. By default they change nothing."""

    def __init__(self, context: MonitorContext) -> None:
        self._context = context
        self._ledger = context.recorder.ledger

    def begin(self) -> None:
        """Begin to monitor. This is called once the snapshot is unpacked."""

    def usage(self, sample: UsageSample) -> None:
        """Take a sample of a node's GPUs into account."""

    def conclude(self, result: Result) -> Result:
        """Return the start's result, changed if need be."""
        return result


def choose(context: MonitorContext) -> List[Monitor]:
    """Return the monitors that the job's settings call for."""
    monitors: List[Monitor] = []
    if context.settings.stage in _STAGES:
        monitors.append(_STAGES[context.settings.stage](context))
    if context.settings.idle_stop:
        monitors.append(Idle(context))
    return monitors


class Idle(Monitor):
    """This monitor stops a job that has been idle for as long as `--idle-stop` allows."""

    _active_at: Optional[float] = None
    _last_activity: object = None
    _has_warned = False

    def usage(self, sample: UsageSample) -> None:
        now, activity, limit = time.monotonic(), self._activity(), self._context.settings.idle_stop or 0.0
        if sample.is_busy is None and not self._has_warned:
            self._has_warned = True
            self._context.recorder.note("nvidia-smi does not say how busy the GPUs are, so --idle-stop cannot act")
        if self._active_at is None or sample.is_busy is not False or activity != self._last_activity:
            self._active_at, self._last_activity = now, activity
        elif now - self._active_at >= limit:
            what = "its GPUs did nothing and it printed" if sample.gpus else "it printed"
            self._context.stop("failed", f"it was idle: {what} nothing for {formatting.duration(limit)} (--idle-stop)")

    def _activity(self) -> object:
        """Return a value that changes whenever a log grows, a task starts or ends, or an attached client is active."""
        start, ledger = self._context.start, self._ledger
        logs = [paths.setup_log(start.name, node) for node in range(self._context.settings.nodes or 1)]
        for task in ledger.running:
            attempt = ledger.attempts[task] - 1
            logs += [paths.task_log(task, attempt, start.member + n) for n in range(ledger.members.get(attempt, 1))]
        size = 0
        for log in logs:
            with contextlib.suppress(OSError):
                size += os.path.getsize(f"{start.folder}/{log}")
        last_attached = f"{start.folder}/{paths.last_attached(start.name)}"
        attached_at = os.path.getmtime(last_attached) if os.path.exists(last_attached) else 0.0
        return size, dict(ledger.running), ledger.counts(), attached_at


class Smoke(Monitor):
    """This monitor passes or fails a short trial of the real command."""

    def begin(self) -> None:
        until = self._context.settings.smoke_until
        self._pattern = re.compile(until, re.MULTILINE) if until else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._line = ""
        self._has_matched = False
        self._has_used_gpu: Optional[bool] = None  # None until the driver has reported it.
        self._needs_gpu: Optional[bool] = None  # None until there has been a sample of the running command.
        self._poll()

    def usage(self, sample: UsageSample) -> None:
        if 0 not in self._ledger.running:
            return
        self._needs_gpu = bool(sample.gpus)
        if sample.is_held or sample.is_busy is not None:
            self._has_used_gpu = bool(self._has_used_gpu or sample.is_held or sample.is_busy)

    def conclude(self, result: Result) -> Result:
        if self._ledger.counts().succeeded:
            if self._pattern and not self._matches():
                return Result("failed", f"the command exited 0, and its log never matched {self._pattern.pattern}", 1)
            return result._replace(reason="the command exited 0")
        return result._replace(exit_code=0) if result.state == "succeeded" else result

    def _poll(self) -> None:
        """Stop the trial if its outcome is known, and otherwise poll again."""
        began, limit = self._ledger.running.get(0), self._context.settings.smoke or 0.0
        span = formatting.duration(limit)
        if began and self._pattern and self._matches():
            self._context.stop("succeeded", f"its log matched {self._pattern.pattern}")
        elif not began or time.time() - began < limit or self._needs_gpu is None:
            self._context.loop.after(_SMOKE_POLL_SECONDS, self._poll)
        elif self._pattern:
            self._context.stop("failed", f"its log did not match {self._pattern.pattern} within {span}")
        elif self._has_used_gpu or not self._needs_gpu:
            used = ", and had used the GPU" if self._needs_gpu else ""
            self._context.stop("succeeded", f"it was still running after {span}{used}")
        elif self._has_used_gpu is None:
            self._context.stop("failed", "nvidia-smi cannot tell whether it used the GPU. Add --smoke-until REGEX")
        else:
            self._context.stop("failed", f"it ran for {span} and never used the GPU")

    def _matches(self) -> bool:
        """Read what is new in the log, and tell whether the log has matched --smoke-until so far."""
        assert self._pattern
        log = f"{self._context.start.folder}/{paths.task_log(0, self._ledger.attempts[0] - 1)}"
        with contextlib.suppress(FileNotFoundError), open(log, "rb") as file:
            file.seek(self._offset)
            unread = os.fstat(file.fileno()).st_size - self._offset
            for _ in range(unread // (1 << 20) + 1):
                text = self._line + self._decoder.decode(file.read(1 << 20)).replace("\r", "\n")
                self._has_matched = self._has_matched or bool(self._pattern.search(text))
                self._line = text.rpartition("\n")[2][-_LONGEST_LINE:]
            self._offset = file.tell()
        return self._has_matched


class Prepare(Monitor):
    """This monitor has the command fill the persistent data folder, unless it has done so before."""

    def begin(self) -> None:
        folder, job, settings = self._context.start.folder, self._context.job, self._context.settings
        if not settings.prepare_again and prepared.is_current(folder, list(job.inputs), settings):
            self._context.stop("succeeded", "its data was there already")
        else:
            prepared.begin_filling(folder, job)

    def conclude(self, result: Result) -> Result:
        if self._ledger.counts().succeeded:
            prepared.finish_filling(self._context.start.folder, self._context.job, self._context.settings.prepare or "")
            found = prepared.faults(list(self._context.job.inputs), self._context.settings)
            diagnostics.record_findings(self._context.recorder, found, self._context.settings.allow)
        return result._replace(exit_code=0) if result.state == "succeeded" else result


_STAGES = {"prepare": Prepare, "smoke": Smoke}
