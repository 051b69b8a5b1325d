"""This module writes a start's journal and summary, and can still report that the disk is full."""

import contextlib
import os
import time
from typing import Callable, List, Optional

from ...jobdir import paths
from ...jobdir.journal import Ledger
from ...jobdir.result import Result, Summary
from ...jobdir.starts import Start
from ...system import files
from ...system.errors import OUT_OF_SPACE
from ...system.files import Json
from ...system.loop import Loop
from ..messages import TaskEnded

_SUMMARY_SECONDS = 0.25
_SYNC_SECONDS = 2.0
_HEARTBEAT_SECONDS = 30.0
_RESERVE_BYTES = 32 * 1024


class Recorder:
    """A recorder applies each event to the ledger at once, and writes the events to the journal in batches."""

    def __init__(self, loop: Loop, start: Start, ledger: Ledger, on_failure: Callable[[OSError], None]) -> None:
        self._loop = loop
        self._start = start
        self.ledger = ledger
        self._on_failure = on_failure
        self.on_flush: Callable[[], None] = lambda: None
        self._lines: List[bytes] = []
        self._size = 0
        self._synced_at = time.monotonic()
        self._summary_is_due = False
        self._summary = Summary(start.submission, ledger.counts(start.shard), time.time(), os.getpid())
        # Space that is given up at the end, so that a full disk can still be reported.
        self._reserve = f"{start.folder}/{paths.STARTS}/{start.name}/reserve"
        self._try_write(lambda: files.write_atomically(self._reserve, os.urandom(_RESERVE_BYTES), sync=False))

    def record(self, event: Json) -> None:
        self.ledger.apply(event)
        self._lines.append(files.dumps(event))

    def note(self, text: str) -> None:
        """Record a message for the user."""
        self.record({"event": "note", "text": text})

    def task_ended(
        self, task: int, attempt: int, ended: TaskEnded, retry: bool = False, crowded: Optional[Json] = None
    ) -> None:
        """Record the end of an attempt. On a full disk it counts as interrupted.

        `crowded` says how its neighbours may have failed it.
        """
        event = {"event": "ended", "task": task, "attempt": attempt, "outcome": ended.outcome, "code": ended.code}
        if ended.cause:
            event["cause"] = ended.cause.value
        if ended.value is not None:
            event["value"] = files.json_number(ended.value)
        if ended.result:
            event["result"] = ended.result
        if crowded:
            event["crowded"] = crowded
        if not self._has_disk_space():
            event["outcome"] = "interrupted"
        elif retry:
            event["retry"] = True
        self.record(dict(event, seconds=round(ended.seconds, 3)))

    def set_state(self, state: str, reason: Optional[str]) -> None:
        self._summary = self._summary._replace(state=state, reason=reason, cause=None)
        if state == "running":
            self._summary = self._summary._replace(began=time.time())
        self.record({"event": "state", "state": state, "reason": reason})

    def flush(self) -> None:
        """Write the buffered events to the journal, and schedule a new summary."""
        if self._lines:
            self._try_write(self._append)
            self._try_write(self.on_flush)
            if not self._summary_is_due:
                self._summary_is_due = True
                self._loop.after(_SUMMARY_SECONDS, self.summarize)

    def summarize(self) -> None:
        """Write the summary, and sync the journal now or soon. This repeats as a heartbeat."""
        self._summary_is_due = False
        self._try_write(self._write_summary)
        self._loop.after(_HEARTBEAT_SECONDS, self.summarize)
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self._sync()
        else:
            self._loop.after(_SYNC_SECONDS, self._sync)

    def _has_disk_space(self) -> bool:
        """Tell whether the disk has free space, and report a failure if not.

        On a full disk, a task that has just ended may have lost output without noticing.
        """
        usage = os.fstatvfs(self._start.journal_fd)
        if usage.f_bavail or not usage.f_blocks:
            return True
        probe = self._reserve + ".probe"
        try:
            files.write_atomically(probe, bytes(4096))
            os.unlink(probe)
        except OSError as error:
            if error.errno in OUT_OF_SPACE:
                self._on_failure(OSError(error.errno, error.strerror))
                return False
        return True

    def finish(self, result: Result) -> None:
        """Free the reserved space, and write the last event and the final summary through to the disk."""
        with contextlib.suppress(OSError):
            os.unlink(self._reserve)
        self.record({"event": "end", "shard": self._start.shard, **result._asdict()})
        self._append()
        os.fsync(self._start.journal_fd)
        self._summary = self._summary._replace(**result._asdict(), ended=time.time(), journal_bytes=self._size)
        self._write_summary(sync=True)

    def _append(self) -> None:
        """Write the buffered lines. After an error, whatever was not written stays in the buffer."""
        self._lines = [b"".join(self._lines)]
        while self._lines[0]:
            written = os.write(self._start.journal_fd, self._lines[0])
            self._size += written
            self._lines[0] = self._lines[0][written:]
        self._lines = []

    def _sync(self) -> None:
        self._synced_at = time.monotonic()
        self._loop.cancel(self._sync)
        self._try_write(lambda: os.fsync(self._start.journal_fd))

    def _write_summary(self, sync: bool = False) -> None:
        shard = self._start.shard
        taken = self.ledger.changes_taken.get(shard, 0)
        summary = self._summary._replace(tasks=self.ledger.counts(shard), changes=taken, updated=time.time())
        path = f"{self._start.folder}/{paths.summary(self._start.name)}"
        files.write_atomically(path, files.pack(summary.to_json()), sync=sync)

    def _try_write(self, write: Callable[[], None]) -> None:
        """Run a write, and pass its error to `on_failure`."""
        try:
            write()
        except OSError as error:
            self._on_failure(error)
