"""Run a short command in the background, and pass its output to a callback."""

import contextlib
import os
from typing import Callable, List, Optional

from .capture import Capture
from .loop import Loop
from .spawn import Launch, Spawner


class BackgroundCommand:
    """This runs one process at a time, so that those which hang in a driver, and cannot be killed, do not pile up."""

    def __init__(self, loop: Loop, timeout: float) -> None:
        self._loop = loop
        self._timeout = timeout
        self._process: Optional[Capture] = None
        self._is_current = False  # Whether that process was started for the current call of `ask`.
        self._callback: Optional[Callable[[str], None]] = None

    def start(self, argv: List[str], callback: Callable[[str], None]) -> None:
        """Start a command. The callback gets its output, which is empty if it could not start or took too long."""
        self._callback, self._is_current = callback, self._process is None
        if self._is_current:
            with contextlib.suppress(OSError):
                launch = Launch(argv, dict(os.environ), "/", 2)
                self._process = Capture(self._loop, Spawner(), launch, self._exited, with_errors=True)
                self._loop.after(self._timeout, self._give_up)
                return
        self._loop.after(0, self._give_up)

    def cancel(self) -> None:
        self._callback = None
        self._loop.cancel(self._give_up)
        if self._process:
            self._process.kill()

    def _exited(self, code: int, output: bytes) -> None:
        self._process = None
        self._finish(os.fsdecode(output) if self._is_current else "")

    def _give_up(self) -> None:
        self._finish("")

    def _finish(self, text: str) -> None:
        callback = self._callback
        self.cancel()
        if callback:
            callback(text)
