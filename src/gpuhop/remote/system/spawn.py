"""Start a program in a process group of its own."""

import contextlib
import errno
import functools
import os
import re
import signal
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence

from .commands import which

Environment = Dict[str, str]

_PLAIN_LINE = re.compile(r"[\w./+-]+(?: +[\w@%+=:,./-]+)*\Z", re.ASCII)
# Words that bash handles itself although a program of that name may exist.
_BASH_WORDS = re.compile(
    r"(alias|bg|bind|break|builtin|caller|case|cd|command|comp(gen|lete|opt)|continue|coproc|declare|dirs|disown|do"
    r"|done|echo|elif|else|enable|esac|eval|exec|exit|export|false|fc|fg|fi|for|function|getopts|hash|help|history|if"
    r"|in|jobs|kill|let|local|logout|mapfile|popd|printf|pushd|pwd|read|readarray|readonly|return|select|set|shift"
    r"|shopt|source|suspend|test|then|time|times|trap|true|type|typeset|ulimit|umask|unalias|unset|until|wait|while"
    r"|\.)\Z"
)


class Launch(NamedTuple):
    """A launch says what to run, and with which environment, folder, descriptors and cores."""

    argv: List[str]
    env: Environment
    cwd: str
    log_fd: int
    keep_fds: Sequence[int] = ()
    cpus: Sequence[int] = ()
    input_fd: Optional[int] = None  # The default is /dev/null.
    output_fd: Optional[int] = None  # The default is the log.


class Spawner:
    """A spawner starts ordinary programs. The child's exit reaches the event loop like any other."""

    def __init__(self) -> None:
        self._ignored = [n for n in range(1, 32) if signal.getsignal(n) == signal.SIG_IGN]

    def start(self, launch: Launch) -> int:
        """Start the program and return its PID. Raise OSError if it cannot be started."""
        argv = _argv_without_bash(launch)
        if argv:
            with contextlib.suppress(OSError):  # Then bash tries, and prints its own error.
                return self._start(launch._replace(argv=argv))
        return self._start(launch)

    def clean_up(self, marker_variables: Mapping[str, str]) -> None:
        """Remove whatever a stopped task has besides its processes."""

    def _start(self, launch: Launch) -> int:
        # The child inherits the folder and the cores: posix_spawn can set neither.
        os.chdir(launch.cwd)
        program = self._find(launch.argv[0], launch.env.get("PATH", os.defpath))
        own_cpus = os.sched_getaffinity(0) if launch.cpus else None
        for fd in launch.keep_fds:
            os.set_inheritable(fd, True)
        try:
            if launch.cpus:
                os.sched_setaffinity(0, launch.cpus)
            try:
                return self._spawn(program, launch.argv, launch)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                shell = which("bash") or "/bin/sh"  # A script with no #! line, as a shell would run it.
                return self._spawn(shell, [shell, program] + launch.argv[1:], launch)
        finally:
            for fd in launch.keep_fds:
                os.set_inheritable(fd, False)
            if own_cpus:
                os.sched_setaffinity(0, own_cpus)

    def _find(self, name: str, path: str) -> str:
        program = name if "/" in name else which(name, path)
        if program is None:
            raise FileNotFoundError(errno.ENOENT, "command not found", name)
        return program

    def _spawn(self, program: str, argv: List[str], launch: Launch) -> int:
        stdin = _null_input() if launch.input_fd is None else launch.input_fd
        stdout = launch.log_fd if launch.output_fd is None else launch.output_fd
        if hasattr(os, "posix_spawn"):
            streams = [(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate((stdin, stdout, launch.log_fd))]
            return os.posix_spawn(program, argv, launch.env, file_actions=streams, setpgroup=0, setsigdef=self._ignored)
        import subprocess

        process = subprocess.Popen(
            argv,
            executable=program,
            env=launch.env,
            stdin=stdin,
            stdout=stdout,
            stderr=launch.log_fd,
            close_fds=False,
            preexec_fn=self._prepare_child,
        )
        process.returncode = 0  # The loop reaps it; this keeps Popen from trying.
        return process.pid

    def _prepare_child(self) -> None:
        os.setpgid(0, 0)
        for number in self._ignored:
            signal.signal(number, signal.SIG_DFL)


@functools.lru_cache(maxsize=1)
def _null_input() -> int:
    return os.open(os.devnull, os.O_RDONLY)


def _argv_without_bash(launch: Launch) -> Optional[List[str]]:
    """Return the argv of a line that bash would only split and run, or None. Skipping bash halves a task's cost."""
    if launch.argv[:-1] != ["bash", "-c", "--"] or not _PLAIN_LINE.match(launch.argv[-1]):
        return None
    argv = launch.argv[-1].split()
    is_function = f"BASH_FUNC_{argv[0]}%%" in launch.env or f"BASH_FUNC_{argv[0]}()" in launch.env
    return None if is_function or _BASH_WORDS.match(argv[0]) or "BASH_ENV" in launch.env else argv
