"""Start a program, and collect its output without waiting for it."""

import os
import signal
from typing import Callable

from . import processes
from .loop import Loop
from .spawn import Launch, Spawner

_MAX_BYTES = 16 << 20


class Capture:
    """A capture is a running program whose output the event loop collects."""

    def __init__(
        self,
        loop: Loop,
        spawner: Spawner,
        launch: Launch,
        done: Callable[[int, bytes], None],
        with_errors: bool = False,
    ) -> None:
        """Start the program, or raise OSError. `done` gets the exit code and the output."""
        self._loop = loop
        self._done = done
        self._output = b""
        self._pipe, writer = os.pipe()
        os.set_blocking(self._pipe, False)
        try:
            self._pid = spawner.start(
                launch._replace(log_fd=writer) if with_errors else launch._replace(output_fd=writer)
            )
        except OSError:
            os.close(self._pipe)
            raise
        finally:
            os.close(writer)
        loop.on_readable(self._pipe, self._read)
        loop.on_exit(self._pid, self._exited)

    def kill(self) -> None:
        if self._pid:
            processes.signal_all([-self._pid], signal.SIGKILL)

    def _read(self) -> bool:
        """Read some output, and tell whether more may be ready."""
        try:
            data = os.read(self._pipe, 1 << 16)
        except BlockingIOError:
            return False
        self._output += data
        if not data or len(self._output) > _MAX_BYTES:
            self._loop.forget(self._pipe)
            return False
        return True

    def _exited(self, code: int) -> None:
        while self._read():
            pass
        self._pid = 0
        self._loop.forget(self._pipe)
        self._loop.cancel(self.kill)
        os.close(self._pipe)
        self._done(code, self._output)
