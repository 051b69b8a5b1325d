"""Ask a helper program something, without waiting for its answer."""

import contextlib
import os
import signal
from typing import Callable, List, Optional

from . import processes
from .launcher import Launch, Spawner
from .loop import Loop

_MOST_BYTES = 1 << 20


class Errand:
    """One process at a time, so that those which hang in a driver, and cannot be killed, do not pile up."""

    def __init__(self, loop: Loop, timeout: float) -> None:
        self._loop = loop
        self._timeout = timeout
        self._pid: Optional[int] = None
        self._pipe: Optional[int] = None
        self._said = b""
        self._answer: Optional[Callable[[str], None]] = None

    def ask(self, argv: List[str], answer: Callable[[str], None]) -> None:
        """`answer` gets its output, which is empty if it could not be started or took too long."""
        self._answer, self._said = answer, b""
        if self._pid is None:
            with contextlib.suppress(OSError):
                self._start(argv)
                self._loop.after(self._timeout, self._give_up)
                return
        self._loop.after(0, self._give_up)

    def cancel(self) -> None:
        self._answer = None
        self._loop.cancel(self._give_up)
        self._close_pipe()
        if self._pid:
            processes.signal_all([-self._pid], signal.SIGKILL)

    def _start(self, argv: List[str]) -> None:
        self._pipe, theirs = os.pipe()
        try:
            self._pid = Spawner().start(Launch(argv, dict(os.environ), "/", theirs))
        finally:
            os.close(theirs)
        os.set_blocking(self._pipe, False)
        self._loop.on_readable(self._pipe, self._read)
        self._loop.on_exit(self._pid, self._exited)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._pipe is not None:
                data = os.read(self._pipe, 1 << 16)
                self._said += data
                if not data or len(self._said) > _MOST_BYTES:
                    self._close_pipe()

    def _exited(self, code: int) -> None:
        self._pid = None
        self._read()
        self._finish(os.fsdecode(self._said))

    def _give_up(self) -> None:
        self._finish("")

    def _finish(self, text: str) -> None:
        answer = self._answer
        self.cancel()
        if answer:
            answer(text)

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            self._loop.forget(self._pipe)
            os.close(self._pipe)
            self._pipe = None
