"""This module holds the runner's event loop."""

import contextlib
import os
import selectors
import signal
import time
from typing import Callable, Dict, List, Optional

from .files import read_bytes

Callback = Callable[[], None]

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_SLEEP = 3600.0


class Loop:
    """A loop calls callbacks, on one thread, for child exits, signals, timers and pipes."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._timers: Dict[Callback, float] = {}
        self._children: Dict[int, Callable[[int], None]] = {}
        self._signal_handlers: Dict[int, Callback] = {}
        self._caught: List[int] = []
        self._wakeup, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self.on_readable(self._wakeup, lambda: os.read(self._wakeup, 4096))
        self.on_signal(signal.SIGCHLD, lambda: None)
        self.adopts = _adopt_orphans()

    def after(self, seconds: float, callback: Callback) -> None:
        """Call the callback once, after that many seconds. Setting the same callback again moves its timer."""
        self._timers[callback] = time.monotonic() + seconds

    def cancel(self, callback: Callback) -> None:
        self._timers.pop(callback, None)

    def on_readable(self, fd: int, callback: Callable[[], object]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, callback)

    def on_writable(self, fd: int, callback: Callback) -> None:
        self._selector.register(fd, selectors.EVENT_WRITE, callback)

    def forget(self, fd: int) -> None:
        """Stop watching a descriptor, if it is watched."""
        with contextlib.suppress(KeyError):
            self._selector.unregister(fd)

    def on_exit(self, pid: int, callback: Callable[[int], None]) -> None:
        """Call the callback when a child exits, with the code as a shell reports it: 128 + N after signal N."""
        self._children[pid] = callback

    def on_signal(self, number: int, callback: Callback) -> None:
        self._signal_handlers[number] = callback
        signal.signal(number, lambda caught, _frame: self._caught.append(caught))

    def may_have_orphans(self) -> bool:
        """Tell whether a task may have left orphans. This cheap test usually spares a search of all processes."""
        try:
            children = read_bytes(f"/proc/self/task/{os.getpid()}/children").split()
        except OSError:
            return True
        return not self.adopts or any(int(pid) not in self._children for pid in children)

    def turn(self) -> None:
        """Sleep until something happens, and handle it."""
        timeout: Optional[float] = None
        if self._timers:
            timeout = min(max(0.0, min(self._timers.values()) - time.monotonic()), _LONGEST_SLEEP)
        ready = self._selector.select(timeout)
        self._handle_signals()
        for key, _events in ready:
            if key.fd in self._selector.get_map():
                key.data()
        # Unless another child has caused this turn, what a child wrote before it exited is read first.
        if not ready or any(key.fd == self._wakeup for key, _events in ready):
            self._reap()
        now = time.monotonic()
        for callback in [c for c, due in self._timers.items() if due <= now]:
            if self._timers.get(callback, now + 1) <= now:
                del self._timers[callback]
                callback()

    def _handle_signals(self) -> None:
        while self._caught:
            self._signal_handlers[self._caught.pop(0)]()

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            # Signals first: a task that a scheduler stopped along with us must not count as finished.
            self._handle_signals()
            if pid in self._children:
                code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                self._children.pop(pid)(code)


def _adopt_orphans() -> bool:
    """Become the parent of the tasks' orphans, and tell whether that worked.

    In a container with no init, their zombies would otherwise hold a slot for ever.
    """
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        return not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return False
