"""An `OpenJob` is the client's side of a job that takes calls while it queues and runs.

Four kinds of thread work on it. The user's add and withdraw calls. The job's own follows its status, and renews a lost
connection. The connection's reads news and sends heartbeats. That of `PendingFutures` ends futures and runs callbacks.
Locks are taken in this order: the one for writing `calls.bin`, the connection's for sending, that of `PendingFutures`.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable

from ...jobs.handle import JobHandle
from ...jobs.observer import Observer
from ...model.log import log
from ...model.status import Status
from ...remote.jobdir import calls, outputs, paths
from ...remote.system.errors import GpuhopError, explain_any
from ...remote.system.files import Json
from ...transport import LoginFailed, Unreachable
from .calls import Call, Calls
from .connection import Connection
from .futures import CallFuture, PendingFutures

_HEARTBEATS_IN_A_SILENCE = 12
_WITHDRAWAL_SECONDS = 10.0
_RETRY_SECONDS = 0.2
_STATUS_SECONDS = 0.3  # Between two looks at the job's status, while a link brings the news of its calls.

# Given why an executor can go on no longer, and its job's last status, returns the error that its futures get.
MakeError = Callable[[Exception | None, Status], BaseException]


class OpenJob(Observer):
    """This adds calls to a submitted job, and follows the job on a thread of its own until it has ended."""

    def __init__(
        self, handle: JobHandle, made: Calls, view: Observer, make_error: MakeError, downloads_outputs: bool
    ) -> None:
        """Take over a job that has just been submitted with its first call."""
        self.id = handle.record.id
        self._owner_pid = os.getpid()
        self._handle = handle
        self._calls = made
        self._view = view
        self._make_error = make_error
        self._writing = threading.RLock()
        self._written_at = time.monotonic()
        self._heartbeat_seconds = handle.job.tasks["calls"]["silence_seconds"] / _HEARTBEATS_IN_A_SILENCE
        self._is_needed = threading.Event()  # It wakes the thread while no job runs.
        self._is_ending = threading.Event()  # It wakes the thread between two looks at the status.
        self._is_closed = False
        self._is_abandoned = False
        self._has_asked_to_cancel = False
        self._status = handle.status_or_unknown()
        self.error: BaseException | None = None  # Why it takes no more calls.
        self._downloads_outputs = downloads_outputs
        if handle.store.transport.is_local:  # The real file, or the mirror's, outlasts this process.
            made.file.continue_in(f"{handle.store.path}/{paths.CALLS}")
        self._futures = PendingFutures(handle.record.id, self._on_initializer_error)
        self._first = [CallFuture(0, made.file.size, self.withdraw)]
        self._futures.add(self._first[0])
        self._connection = Connection(handle, made.file, self._futures.receive, self._beat, self._abandon)
        self._connection.open()
        self._has_ended = threading.Event()
        threading.Thread(target=self._run, name="gpuhop-job", daemon=True).start()

    @property
    def is_inherited(self) -> bool:
        """Tell whether this process is a fork of the one whose threads serve the job."""
        return os.getpid() != self._owner_pid

    def take_first_future(self) -> CallFuture:
        return self._first.pop()

    def add(self, call: Call) -> CallFuture:
        """Store a call, send it if the job can be reached, and return its future."""
        with self._writing:
            if self.error:
                raise self.error.with_traceback(None)
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            future = CallFuture(self._calls.add(call), self._calls.file.size, self.withdraw)
            self._futures.add(future)
            self._commit()
        self._connection.send()
        self._is_needed.set()
        return future

    def withdraw(self, tasks: Iterable[int] | None) -> None:
        """Cancel the futures of those calls, or of all, that can be kept from beginning."""
        if self.is_inherited:
            return
        with self._writing:
            if self._calls.file.is_in_a_record:  # A finalizer has interrupted this thread's pickling.
                self.withdraw_soon(tasks)
                return
        with self._writing, self._connection.unsent() as unsent_from:
            futures = self._futures.not_begun(tasks)
            if unsent_from is not None:  # Nobody can be asked about the others.
                futures = [future for future in futures if future.end > unsent_from]
            if not futures:
                return
            self._calls.file.append(calls.WITHDRAWAL, tasks=[future.task for future in futures])
            self._futures.expect_withdrawal(futures, self._calls.file.size)
            if unsent_from is not None:
                self._futures.confirm_withdrawal(futures)
            self._commit()
        self._connection.send()
        self._futures.await_withdrawal(futures, _WITHDRAWAL_SECONDS)

    def close(self, cancels_futures: bool = False) -> None:
        """Take no more calls, and have the job end once it has made those that it has."""
        if cancels_futures:
            self.withdraw(None)
        with self._writing:
            if not self._is_closed and not self.error:
                self._calls.file.append(calls.CLOSE)
                self._commit()
            self._is_closed = True
        self._connection.send()
        self._is_needed.set()
        self._is_ending.set()
        if cancels_futures and self._status.state == "queued" and not self._connection.is_up:
            self.cancel()  # A pod that has yet to start cannot be told to leave calls out.

    def close_soon(self) -> None:
        """Have another thread call `close`. The garbage collector may call this while any lock is held."""
        self._futures.run_soon(self.close)

    def withdraw_soon(self, tasks: Iterable[int] | None) -> None:
        """Have another thread call `withdraw`. The garbage collector may call this while any lock is held."""
        self._futures.run_soon(functools.partial(self.withdraw, tasks))

    def cancel(self) -> None:
        """Stop the job. The futures of calls that have not begun are cancelled."""
        self._is_abandoned = True
        self._is_needed.set()
        self._is_ending.set()

    def wait(self) -> None:
        """Wait until the job and all its futures have ended."""
        if not self._futures.is_own_thread():
            self._has_ended.wait()

    def on_event(self, event: Json) -> None:
        self._view.on_event(event)

    def update(self, status: Status) -> None:
        self._view.update(status)

    def around_submit(self, submit: Callable[[], None]) -> None:
        if self._must_cancel(is_queued=True):
            return
        self._connection.mark_readable()
        self._view.around_submit(submit)
        self._connection.mark_readable()

    def _commit(self) -> None:
        self._calls.file.commit()
        self._written_at = time.monotonic()

    def _beat(self) -> None:
        """Show the runner that this process lives, unless a recent record has."""
        if time.monotonic() - self._written_at > self._heartbeat_seconds and self._writing.acquire(blocking=False):
            try:
                self._calls.file.append(calls.HEARTBEAT)
                self._commit()
            finally:
                self._writing.release()
            self._connection.send_if_idle()

    def _on_initializer_error(self, error: BaseException) -> BaseException:
        failure = GpuhopError(f"the initializer failed: {error!r}")
        failure.__cause__ = error
        return self._fail_futures(failure)  # The runner stops the job.

    def _abandon(self, cause: Exception) -> None:
        """Fail every future because of this fault, and stop the job."""
        self._fail_futures(cause)
        self.cancel()

    def _fail_futures(self, cause: Exception | None) -> BaseException:
        error = self.error or self._make_error(cause, self._status)
        with self._writing:
            self.error = error
            self._futures.fail_all(error)
        return error

    def _run(self) -> None:
        try:
            self._follow_to_the_end()
            self._finish()
        except Exception as error:  # Whatever it is, the futures must end.
            if not self._futures:
                log.warning(explain_any(error))
            self._fail_futures(error)
        finally:
            self._connection.close()
            self._futures.close()
            with self._writing:
                self._calls.file.close()
            self._has_ended.set()

    def _follow_to_the_end(self) -> None:
        """Follow the job. If it has ended only because it lost touch with us, the next call has it submitted again."""
        while True:
            try:
                status = self._follow_one_submission()
                if not self._has_ended_for_silence(status) or not self._await_more_calls():
                    return
                self._connection.keep_up(status)
            except LoginFailed:
                raise
            except Unreachable:
                pass
            time.sleep(_RETRY_SECONDS)  # For the calls to arrive, which makes the job queued again.

    def _follow_one_submission(self) -> Status:
        for status in self._handle.follow(self, has_answered=True):
            self._on_status(status)
            if self._connection.is_up and not status.has_ended:
                self._is_ending.wait(_STATUS_SECONDS)
        if self._futures:
            self._connection.read_rest()
        return status

    def _on_status(self, status: Status) -> None:
        if status.is_unreadable:
            self._view.update(status)
            self._connection.keep_up(status)
            return
        if self._status.state == "queued" and status.state != "queued" and not self._connection.is_up:
            self._connection.mark_readable()
        self._status = status
        if status.has_ended:
            return
        self._connection.keep_up(status)
        # A status may lag behind the news, and show a job as queued that has made its calls already.
        is_queued = status.state == "queued" and (bool(status.needs_submit) or not self._futures.has_seen_a_start)
        if self._must_cancel(is_queued) and not self._has_asked_to_cancel:
            with contextlib.suppress(Unreachable):  # It is tried again at the next status.
                self._handle.request_cancel()
                self._has_asked_to_cancel = True

    def _must_cancel(self, is_queued: bool) -> bool:
        """Tell whether the job is of no more use. It need not wait in a queue just to end."""
        return self._is_abandoned or (is_queued and self._is_closed and not self._futures)

    def _has_ended_for_silence(self, status: Status) -> bool:
        has_run_out = status.state == "succeeded" or (status.state == "failed" and bool(status.exit_code))
        return has_run_out and self._handle.progress.ledger.calls.client_is_gone

    def _await_more_calls(self) -> bool:
        """Wait until there is a call to make, and return False if there will be none."""
        while True:
            self._is_needed.clear()
            if self._is_abandoned or self._futures or self._is_closed:
                return bool(self._futures) and not self._is_abandoned
            self._connection.drop()
            self._is_needed.wait(1.0)

    def _finish(self) -> None:
        """End the futures that the job has ended without, and download its kept files."""
        if self._is_abandoned:
            self._futures.cancel_all_not_begun()
        has_all = not self._futures
        if self._futures or not self._is_closed:
            self._fail_futures(None)
        if has_all and self._status.starts:
            self._handle.store.call(outputs.record_results_fetched)
        if self._downloads_outputs or self._handle.job.keep:
            self._handle.finish(self._status)
