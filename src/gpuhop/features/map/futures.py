"""These classes hold the futures of an `Executor`, and end each of them exactly once."""

import concurrent.futures
import functools
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...jobs.logs import shown_lines
from ...model.log import log
from ...remote.host.call_relay import Ended, News
from .held_results import HeldResults, OnDisk
from .outcomes import LOG_LINES, CallFailed, CallOutcome, Ending, outcome_of


class _Reloaded:
    """This stands in a future for a value that is unpickled anew whenever it is asked for."""

    def __init__(self, ending: Ending, result: OnDisk) -> None:
        self._ending = ending
        self._result = result

    def load(self) -> Any:
        return outcome_of(self._ending, self._result.read()).value


class CallFuture(concurrent.futures.Future[Any]):
    """This is the future of one call. Only the job can tell whether it is in time to cancel that."""

    def __init__(self, task: int, end: int, withdraw: Callable[[list[int]], None]) -> None:
        super().__init__()
        self.task = task
        self.end = end  # Of its record in `calls.bin`.
        self.withdrawal_end = 0  # Likewise, of a record that withdraws it.
        self._withdraw = withdraw

    def cancel(self) -> bool:
        if not (self.done() or self.running()):
            self._withdraw([self.task])
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Any:
        try:
            value = super().result(timeout)
        finally:
            del self  # The exception's traceback would otherwise keep this future, and so itself, alive.
        return value.load() if isinstance(value, _Reloaded) else value

    def set_cancelled(self) -> None:
        """Cancel a future that has not begun, and wake those who wait for it."""
        super().cancel()
        self.set_running_or_notify_cancel()


class PendingFutures:
    """This holds the futures that have not ended. Their callbacks run on a thread of their own."""

    def __init__(self, job_id: str, on_initializer_error: Callable[[BaseException], BaseException]) -> None:
        self._job_id = job_id
        self._on_initializer_error = on_initializer_error
        self._futures: dict[int, CallFuture] = {}
        self._changed = threading.Condition()
        self._awaited: set[int] = set()  # The tasks that a thread is waiting to cancel.
        self._withdrawn: dict[int, CallFuture] = {}  # Those among them that it now may.
        self._being_withdrawn: set[int] = set()
        self.has_seen_a_start = False
        self._held = HeldResults()
        self._endings: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._end_futures, name="gpuhop-futures", daemon=True)
        self._thread.start()

    def __bool__(self) -> bool:
        return bool(self._futures)

    def add(self, future: CallFuture) -> None:
        with self._changed:
            self._futures[future.task] = future

    def not_begun(self, tasks: Iterable[int] | None) -> list[CallFuture]:
        """Return the futures of those tasks, or of all, whose calls are not known to have begun."""
        with self._changed:
            futures = self._futures.values() if tasks is None else filter(None, map(self._futures.get, tasks))
            return [future for future in futures if not future.running()]

    def receive(self, news: News, pieces: list[bytes]) -> None:
        """Act on news of the job. A call that is reported twice is ignored the second time."""
        with self._changed:
            for future in self.not_begun(news.started):
                self.has_seen_a_start = True
                if not future.running():  # It may be listed twice, if it was retried.
                    future.set_running_or_notify_cancel()
            for ended in news.ended:
                if ended.task in self._futures:
                    result = self._held.hold([*pieces, ended.result], self._futures[ended.task])
                    self._endings.put(
                        functools.partial(self._finish, self._take(ended.task), ended._replace(result=b""), result)
                    )
                pieces = []
            for task in news.cancelled:
                self._cancel(task)
            for future in self.not_begun(self._being_withdrawn) if news.size_for_next_runner else []:
                if future.withdrawal_end <= news.size_for_next_runner:
                    self._cancel(future.task)
            self._changed.notify_all()

    def expect_withdrawal(self, futures: Sequence[CallFuture], record_end: int) -> None:
        """Note that this thread withdraws these futures' calls, by the record that ends there."""
        with self._changed:
            for future in futures:
                if future.task in self._futures:
                    future.withdrawal_end = future.withdrawal_end or record_end
                    self._awaited.add(future.task)
                    self._being_withdrawn.add(future.task)

    def confirm_withdrawal(self, futures: Sequence[CallFuture]) -> None:
        with self._changed:
            for future in futures:
                self._cancel(future.task)

    def await_withdrawal(self, futures: Sequence[CallFuture], seconds: float) -> None:
        """Wait until each of these calls is withdrawn or has begun, and cancel the futures of the former."""
        undecided = list(futures)

        def is_decided() -> bool:
            while undecided and (undecided[-1].task not in self._futures or undecided[-1].running()):
                undecided.pop()
            return not undecided

        try:
            with self._changed:
                self._changed.wait_for(is_decided, seconds)
        finally:
            with self._changed:
                self._awaited.difference_update(future.task for future in futures)
                withdrawn = [self._withdrawn.pop(future.task) for future in futures if future.task in self._withdrawn]
            for future in withdrawn:
                future.set_cancelled()

    def fail_all(self, error: BaseException) -> None:
        with self._changed:
            for task in list(self._futures):
                self._endings.put(functools.partial(self._take(task).set_exception, error))
            self._changed.notify_all()

    def cancel_all_not_begun(self) -> None:
        """Cancel the futures that have not begun, once no runner can begin them."""
        with self._changed:
            self.confirm_withdrawal(self.not_begun(None))
            self._changed.notify_all()

    def run_soon(self, action: Callable[[], None]) -> None:
        """Have the thread of the callbacks run an action. This takes no lock."""
        self._endings.put(action)

    def close(self) -> None:
        """Wait for the last futures to end, and for their callbacks."""
        self._endings.put(None)
        self._thread.join()

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def _take(self, task: int) -> CallFuture:
        self._being_withdrawn.discard(task)
        return self._futures.pop(task)

    def _cancel(self, task: int) -> None:
        if task not in self._futures:
            return
        future = self._take(task)
        if future.running():  # As by `gpuhop cancel --task`.
            error = CallFailed(f"{Ending(self._job_id, task, 'cancelled').name} was cancelled")
            self._endings.put(functools.partial(future.set_exception, error))
        elif task in self._awaited:
            self._withdrawn[task] = future
        else:
            self._endings.put(future.set_cancelled)

    def _end_futures(self) -> None:
        while end := self._endings.get():
            try:
                end()
            except BaseException as error:  # A callback that calls `sys.exit` must not keep other futures from ending.
                log.error(f"the callback of a future raised {error!r}")
            del end

    def _finish(self, future: CallFuture, ended: Ended, result: bytes | OnDisk) -> None:
        tail = shown_lines(ended.log_tail, LOG_LINES) if ended.log_tail else ()
        ending = Ending(self._job_id, ended.task, ended.state, ended.exit_code, ended.cause, tail)
        try:
            outcome = outcome_of(ending, result.read() if isinstance(result, OnDisk) else result)
        except BaseException as error:
            outcome = CallOutcome(error=error)
        if outcome.error is not None:
            future.set_exception(
                self._on_initializer_error(outcome.error) if outcome.is_of_initializer else outcome.error
            )
        else:
            future.set_result(_Reloaded(ending, result) if isinstance(result, OnDisk) else outcome.value)
