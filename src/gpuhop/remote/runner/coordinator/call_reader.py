"""This module reads `calls.bin` for the coordinator, and adds an `Executor`'s calls to the sweep as they arrive."""

import time
from array import array
from typing import Callable, List, Optional, Sequence

from ...jobdir import calls
from ...jobdir.calls import CallSettings
from ...jobdir.journal import PENDING
from ...jobdir.spec import Submission
from ...jobdir.starts import Start
from ...system import files, formatting, processes
from ...system.backoff import pause_after
from ...system.loop import Loop
from .recorder import Recorder
from .wake_socket import WakeSocket

_CLIENT_CHECK_SECONDS = 1.0
_BUSY_WAKE_SECONDS = 0.005  # While calls wait for a slot, the client is woken no more often, and reads more at once.


class CallReader:
    """This knows where the record of each call is, and whether more calls may come."""

    def __init__(
        self, loop: Loop, start: Start, submission: Submission, settings: CallSettings, recorder: Recorder
    ) -> None:
        """Read the calls that are there, and put those that are new in the journal."""
        self._loop = loop
        self._start = start
        self._settings = settings
        self._recorder = recorder
        self._ledger = recorder.ledger
        self.offsets = array("Q")  # By task.
        self._bytes_read = calls.FIRST_RECORD
        self._is_closed = settings.client is None
        # From another host, or another PID namespace, a client that lives cannot be told from one that has died.
        self._sees_client = bool(settings.client and processes.is_alive(settings.client))
        self._heard_at = self._active_at = self._polled_at = self._woken_at = time.monotonic()
        self._on_change: Callable[[range, Sequence[int]], None] = lambda added, withdrawn: None
        self._guarded: Callable[[Callable[[], None]], None] = lambda action: action()
        self._socket: Optional[WakeSocket] = None
        self.read()
        is_resumed_by_user = submission.number > 1 and not submission.requeues
        if is_resumed_by_user and self.expects_more:  # The client counts as gone until it is heard from.
            self._record(client_is_gone=True)

    @property
    def expects_more(self) -> bool:
        return not (self._is_closed or self._ledger.calls.client_is_gone)

    def follow(
        self, on_change: Callable[[range, Sequence[int]], None], guarded: Callable[[Callable[[], None]], None]
    ) -> None:
        """Go on reading as the file grows. `on_change` gets the tasks that were added, and those withdrawn."""
        if self._settings.client is None:
            return
        self._on_change, self._guarded = on_change, guarded
        self._socket = WakeSocket(self._loop, self._start, self._poll)
        self._recorder.on_flush = self._announce
        self._poll()
        self._check_client()

    def read(self) -> None:
        """Take in the records that have been added since the last call."""
        known_total, bytes_read_before = self._ledger.total, self._bytes_read
        withdrawn: List[int] = []
        named: List[files.Json] = []
        has_news = False
        for record in calls.read_records(self._start.folder, self._bytes_read):
            is_new = record.end > self._ledger.calls.bytes_read  # To earlier starts too.
            self._bytes_read = record.end
            if record.kind == calls.CALL:
                self.offsets.append(record.offset)
            elif record.kind == calls.CLOSE:
                self._is_closed = True
            elif record.kind == calls.WITHDRAWAL and is_new:
                withdrawn += record.fields["tasks"]
            elif record.kind == calls.PARAMETERS and is_new:
                named.append(record.fields)
            has_news = has_news or (is_new and (record.kind != calls.HEARTBEAT or self._ledger.calls.client_is_gone))
        if self._bytes_read > bytes_read_before:
            self._heard_at = time.monotonic()
        if has_news and self._settings.client:
            withdrawn = [task for task in withdrawn if self._has_not_begun(task)]
            self._record(**{"withdrawn": withdrawn} if withdrawn else {})
            for fields in named:
                self._recorder.record({"event": "proposed", "sample": fields["task"], "parameters": fields["values"]})
            self._on_change(range(known_total, self._ledger.total), withdrawn)

    def close(self) -> None:
        """Stop reading. Calls that come later are left for the next start."""
        self._loop.cancel(self._poll)
        self._loop.cancel(self._check_client)
        self._loop.cancel(self._wake_clients)
        self._recorder.on_flush = lambda: None
        if self._socket:
            self._socket.close()

    def _has_not_begun(self, task: int) -> bool:
        return task >= self._ledger.total or (self._ledger.states[task] == PENDING and not self._ledger.attempts[task])

    def _record(self, **more: object) -> None:
        self._recorder.record({"event": "calls", "read": self._bytes_read, "total": len(self.offsets), **more})

    def _poll(self) -> None:
        assert self._socket
        self._guarded(self.read)
        self._polled_at = time.monotonic()
        if not self._socket.clients:
            self._loop.after(pause_after(self._polled_at - self._active_at), self._poll)

    def _announce(self) -> None:
        """Let the client see the journal's new events. It may well answer them with a call, so look for that soon."""
        assert self._socket
        now = time.monotonic()
        if not self._socket.clients:
            files.publish(self._start.journal_fd)
            self._active_at = now
            self._loop.after(self._polled_at + pause_after(0) - now, self._poll)
        elif self._ledger.counts().pending:
            self._loop.after(self._woken_at + _BUSY_WAKE_SECONDS - now, self._wake_clients)
        else:
            self._wake_clients()

    def _wake_clients(self) -> None:
        assert self._socket
        self._woken_at = time.monotonic()
        self._socket.wake_clients()

    def _check_client(self) -> None:
        """Expect no more calls once the client's process has ended, or it has sent nothing for long."""
        assert self._settings.client
        self._loop.after(_CLIENT_CHECK_SECONDS, self._check_client)
        has_died = self._sees_client and not processes.is_alive(self._settings.client)
        self._guarded(self.read)
        is_silent = time.monotonic() - self._heard_at > self._settings.silence_seconds
        if self.expects_more and (has_died or is_silent):
            how = (
                "has ended"
                if has_died
                else f"has sent nothing for {formatting.duration(self._settings.silence_seconds)}"
            )
            self._record(client_is_gone=True)
            self._recorder.note(f"the program that submits the calls {how}, so the job will end after those it has")
