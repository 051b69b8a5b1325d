"""Start a program in a process group of its own."""

import errno
import os
import signal
from typing import Dict, List, NamedTuple, Sequence

from .programs import which

Environment = Dict[str, str]


class Launch(NamedTuple):
    argv: List[str]
    env: Environment
    cwd: str
    log_fd: int
    keep_fds: Sequence[int] = ()
    cpus: Sequence[int] = ()


class Spawner:
    """The launcher for ordinary programs. The child's exit reaches the loop like any other."""

    def __init__(self) -> None:
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._ignored = [n for n in range(1, 32) if signal.getsignal(n) == signal.SIG_IGN]
        self._found: Dict[str, str] = {}

    def start(self, launch: Launch) -> int:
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
        if "/" in name:
            return name
        program = self._found.get(name) or which(name, path)
        if program is None:
            raise FileNotFoundError(errno.ENOENT, "command not found", name)
        if os.path.isabs(program):
            self._found[name] = program
        return program

    def _spawn(self, program: str, argv: List[str], launch: Launch) -> int:
        if hasattr(os, "posix_spawn"):
            streams = [(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate((self._null, *[launch.log_fd] * 2))]
            return os.posix_spawn(program, argv, launch.env, file_actions=streams, setpgroup=0, setsigdef=self._ignored)
        import subprocess

        process = subprocess.Popen(
            argv,
            executable=program,
            env=launch.env,
            stdin=self._null,
            stdout=launch.log_fd,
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
