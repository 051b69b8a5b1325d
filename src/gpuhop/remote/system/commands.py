"""Run a short command, and wait for its output."""

import os
from typing import Mapping, NamedTuple, Optional, Sequence

from .errors import GpuhopError

NOT_FOUND = 127  # The exit code that a shell gives for a missing program.


class NoAnswer(GpuhopError):
    """A command did not finish within its timeout."""


class Completed(NamedTuple):
    """This is the exit code and the output of a command that has finished."""

    code: int
    out: str
    err: str

    @property
    def output(self) -> str:
        """This is all that the command printed or else its exit code, for an error message."""
        return (self.out + "\n" + self.err).strip() or f"exit code {self.code}"


def which(name: str, path: Optional[str] = None) -> Optional[str]:
    for folder in (os.environ.get("PATH", os.defpath) if path is None else path).split(os.pathsep):
        candidate = os.path.join(folder, name)
        if os.access(candidate, os.X_OK) and not os.path.isdir(candidate):
            return candidate
    return None


def run_command(
    argv: Sequence[str],
    timeout: Optional[float],
    text: str = "",
    env: Optional[Mapping[str, str]] = None,
    own_session: bool = False,
) -> Completed:
    """Run a short command with `text` as its input. Raise NoAnswer if it takes over `timeout` seconds.

    With `own_session`, a Ctrl-C on the terminal does not reach it.
    """
    import subprocess

    pipe = subprocess.PIPE
    process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=own_session)
    try:
        out, err = process.communicate(os.fsencode(text), timeout)
    except subprocess.TimeoutExpired:
        process.kill()  # Not waited for: one that hangs in a driver cannot be reaped.
        raise NoAnswer(f"{os.path.basename(argv[0])} gave no answer in {timeout:g} s") from None
    except KeyboardInterrupt:
        if not own_session:
            process.kill()
        raise
    return Completed(process.returncode, os.fsdecode(out), os.fsdecode(err))
