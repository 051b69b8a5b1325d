"""Run the `--setup` commands in bash, and collect what they export."""

import os
from typing import Callable, Optional, Sequence

from .launcher import Environment, Launch, Spawner
from .loop import Loop

# The variables come back through a pipe, not a file, since secrets are among them. They are sent at the
# end and on exit, because the commands may set a trap of their own, or leave early.
_SCRIPT = r"""
exec 99>&1 >&2
__gpuhop_report() { printf "\0" >&99; command -p env -0 >&99; }
__gpuhop_commands=("$@"); set --; __gpuhop_done=0
trap '[ $? != 0 -o $((__gpuhop_done + 1)) -lt ${#__gpuhop_commands[@]} ] || __gpuhop_report' EXIT
set -e
for __gpuhop_next in "${__gpuhop_commands[@]}"; do eval "$__gpuhop_next"; __gpuhop_done=$((__gpuhop_done + 1)); done
__gpuhop_report
"""
_SHELL_STATE = ("_", "PWD", "OLDPWD")


class Setup:
    def __init__(self, loop: Loop, done: Callable[[int, Optional[Environment]], None]) -> None:
        """`done` gets the exit code and, after a success, the environment."""
        self._loop = loop
        self._done = done
        self._exports = b""
        self._pipe = -1

    def start(self, spawner: Spawner, commands: Sequence[str], launch: Launch) -> None:
        self._pipe, writer = os.pipe()
        os.set_blocking(self._pipe, False)
        try:
            pid = spawner.start(launch._replace(argv=["bash", "-c", _SCRIPT, "setup", *commands], output_fd=writer))
        finally:
            os.close(writer)
        self._loop.on_readable(self._pipe, self._read)
        self._loop.on_exit(pid, self._exited)

    def _read(self) -> bool:
        try:
            data = os.read(self._pipe, 1 << 16)
        except BlockingIOError:
            return False
        if not data:
            self._loop.forget(self._pipe)
        self._exports += data
        return bool(data)

    def _exited(self, code: int) -> None:
        while self._read():
            pass
        self._loop.forget(self._pipe)
        os.close(self._pipe)
        if code or b"\0" not in self._exports:
            self._done(code, None)
            return
        pairs = (os.fsdecode(entry).partition("=") for entry in self._exports.split(b"\0")[1:] if entry)
        self._done(0, {name: value for name, _, value in pairs if name not in _SHELL_STATE})
