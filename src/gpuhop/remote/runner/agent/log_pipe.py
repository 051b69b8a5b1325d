"""This module copies a process's output to its log.

It goes through a pipe, because `echo > /dev/stderr` would empty a file. The agent copies for the first
second, which spares short tasks a process. Then `cat` takes over, and outlives a runner that is killed.
"""

import contextlib
import io
import os
from typing import Callable, Optional

from ...system.causes import Cause
from ...system.commands import which
from ...system.loop import Loop
from ...system.spawn import Launch, Spawner
from .. import messages
from ..messages import Failed

_HAND_OVER_SECONDS = 1.0
_DRAIN_SECONDS = 2.0
# A scheduler signals every process of a job, and a task that is saving must still be able to print.
_WITHOUT_SIGNALS = ["sh", "-c", """trap '' TERM INT HUP USR1 USR2; exec "$@" 2>/dev/null""", "sh"]


class LogPipe:
    """A `LogPipe` is a pipe to a log file. The process writes to `fd`."""

    output_fd: Optional[int] = None  # Where standard output goes, if not to `fd` too.

    def __init__(
        self, loop: Loop, path: str, failed: Callable[[Failed], None], is_lazy: bool = False, copy: Optional[str] = None
    ) -> None:
        """With `is_lazy`, the file is not created until there is output, or the process has run for a while.

        The output is also appended to the file `copy`.
        """
        self._copy_path = copy
        self._copy_file = io.FileIO(copy, "a") if copy else None  # Kept open, since a script may rename it.
        self._copier = ["tee", "-a", f"/dev/fd/{self._copy_file.fileno()}"] if self._copy_file else ["cat"]
        self._loop = loop
        self._failed = failed
        self.has_lost_output = False
        self._path = path
        self._log = None if is_lazy else io.FileIO(path, "a")
        self._is_copying = True
        self._reader, self.fd = os.pipe()
        self._done: Optional[Callable[[], None]] = None
        self._has_cat = False
        os.set_blocking(self._reader, False)

    def __enter__(self) -> "LogPipe":
        """Begin the block within which the process must be started."""
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self.fd)
        self._loop.on_readable(self._reader, self._copy)
        self._loop.after(_HAND_OVER_SECONDS, self._hand_over)

    def finish(self, done: Callable[[], None]) -> None:
        """Call `done` once all that has been printed is in the log."""
        self.drain()
        self._done = done
        if self._has_cat:
            self._loop.after(_DRAIN_SECONDS, self._call_done)
        else:
            self._hand_over()
            self._call_done()

    def drain(self) -> None:
        """Copy what is in the pipe now."""
        for _ in range(16):  # Bounded: a leftover process may never stop printing.
            if not self._is_copying or not self._copy():
                break

    def create(self) -> None:
        """Create the log, if it does not exist yet."""
        if self._log is None:
            try:
                self._log = io.FileIO(self._path, "a")
            except OSError as error:
                self._fail(messages.failed(error, self._path))
            if self._log and not self._is_copying:
                self._log.close()

    def remove_if_empty(self) -> None:
        """Remove the log if nothing is in it, and nothing can be written to it any more."""
        if self._log and not self._is_copying and not self._has_cat:
            with contextlib.suppress(OSError):
                if not os.path.getsize(self._path):
                    os.unlink(self._path)

    def _fail(self, failure: Failed) -> None:
        self.has_lost_output = True
        self._failed(failure)

    def _copy(self) -> bool:
        """Copy one chunk from the pipe to the log, and tell whether there was one."""
        try:
            data = os.read(self._reader, 1 << 16)
        except BlockingIOError:
            return False
        if not data:
            self._close()
            return False
        self.create()
        try:
            for file in filter(None, (self._log, self._copy_file)):
                rest = data
                while rest:
                    rest = rest[file.write(rest) :]
        except OSError as error:
            self._fail(messages.failed(error, self._path))
        return True

    def _hand_over(self) -> None:
        """Start `cat` to do the copying. If it cannot be started, the agent goes on copying."""
        if self._is_copying:
            self.create()
        if not (self._is_copying and self._log and which(self._copier[0])):
            return
        os.set_blocking(self._reader, True)
        try:
            env = {"PATH": os.environ.get("PATH", os.defpath)}
            argv = [*_WITHOUT_SIGNALS, *self._copier]
            keep_fds = [self._copy_file.fileno()] if self._copy_file else []
            pid = Spawner().start(Launch(argv, env, "/", self._log.fileno(), keep_fds, input_fd=self._reader))
        except OSError:
            os.set_blocking(self._reader, False)
            return
        self._has_cat = True
        self._loop.on_exit(pid, self._cat_exited)
        self._close()

    def _cat_exited(self, code: int) -> None:
        self._has_cat = False
        if 0 < code < 128:
            reason = f"cannot write to {self._copy_path or self._path}: the disk is full, or the quota is used up"
            self._fail(Failed(reason, Cause.DISK_FULL))
        self._call_done()

    def _close(self) -> None:
        self._loop.cancel(self._hand_over)
        self._loop.forget(self._reader)
        os.close(self._reader)
        self._is_copying = False
        for file in filter(None, (self._log, self._copy_file)):
            file.close()

    def _call_done(self) -> None:
        """Call the callback that `finish` was given, at most once."""
        self._loop.cancel(self._call_done)
        done, self._done = self._done, None
        if done:
            done()


class WorkerLogPipe(LogPipe):
    """This leads to the log of whichever call a worker has last begun. So the agent does all the copying."""

    def switch(self, path: str) -> None:
        """Send what is printed from now on to another log."""
        self.drain()
        if self._log:
            self._log.close()
        self._path, self._log = path, None

    def _hand_over(self) -> None:
        pass


class SplitLogPipe(LogPipe):
    """This has a pipe for each of the two streams. Both lead to the log, and each to a copy of its own."""

    def __init__(
        self, loop: Loop, path: str, failed: Callable[[Failed], None], output: Optional[str], errors: Optional[str]
    ) -> None:
        super().__init__(loop, path, failed, copy=errors)
        self._output = LogPipe(loop, path, failed, copy=output)
        self.output_fd = self._output.fd

    def __exit__(self, *error: object) -> None:
        self._output.__exit__(*error)
        super().__exit__(*error)

    def finish(self, done: Callable[[], None]) -> None:
        def finish_errors() -> None:
            self.has_lost_output = self.has_lost_output or self._output.has_lost_output
            LogPipe.finish(self, done)

        self._output.finish(finish_errors)

    def remove_if_empty(self) -> None:
        if not (self._output._is_copying or self._output._has_cat):
            super().remove_if_empty()
