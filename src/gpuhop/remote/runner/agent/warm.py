"""This is the agent's end of the fork servers: one for each interpreter and list of libraries, so usually just one.

Each task has a socket of its own. The server reads a `ForkRequest` from it and forks; the fork sends its process id,
and runs only once it is sent its descriptors. So whenever a server dies, a task has either started, or can safely be
requested again.
"""

import array
import contextlib
import functools
import os
import signal
import socket
from typing import Callable, Dict, List, Optional, Sequence, Set, Tuple, Union

from ...jobdir import calls, paths, payloads
from ...jobdir.workspace import OwnCopy
from ...payloads.warm.protocol import Forked, ForkRequest, Learned, OtherLibraries, Refused
from ...system import processes
from ...system.link import Link
from ...system.loop import Loop
from ...system.spawn import Launch, Spawner
from . import warm_commands
from .log_pipe import LogPipe

_MAX_SERVERS = 8
_MAX_NOTICES = 10
_MAX_DEATHS = 3  # In a row.
_TIMEOUT_SECONDS = 900.0

Start = Callable[[Launch], int]


class _Server:
    """This is what the agent knows of one fork server. It is kept when the server's process is replaced."""

    def __init__(self, interpreter: List[str], libraries: Optional[List[str]]) -> None:
        self.interpreter = interpreter
        self.libraries = libraries  # Those that its scripts begin by importing. The first script decides.
        self.left_to_tasks: List[str] = []  # It stops importing at the first of these.
        self.other_scripts: Dict[Tuple[str, str], List[str]] = {}  # Those that begin with other libraries.
        self.control: Optional[socket.socket] = None
        self.pid = 0
        self.env: Dict[str, str] = {}
        self.learned: Dict[str, str] = {}  # Modules in the order of their import, and their files.
        self.learned_sent = 0  # How many of the learned modules the running process has been sent.
        self.banned: List[str] = []  # Libraries whose learned modules it must not import.
        self.cold_scripts: Set[Tuple[str, str]] = set()  # Scripts whose imports cannot be shared, and their folders.
        self.sets: Dict[Tuple[str, str], Set[str]] = {}  # The variables that each script was seen to set.
        self.deaths = 0

    def end(self) -> None:
        """End the server's process. The next request starts a new one."""
        if self.control:
            self.control.close()
            processes.signal_all([-self.pid], signal.SIGTERM)
        self.control, self.learned_sent = None, 0


class Forks:
    """This starts the fork servers, and gets from them a warm process for each task."""

    def __init__(
        self, loop: Loop, folder: str, preload: Sequence[str], log: Callable[[], LogPipe], notify: Callable[[str], None]
    ) -> None:
        self._loop = loop
        self._folder = folder
        self._preload = preload
        self._log = log
        self._notify = notify
        self._servers: Dict[Tuple[str, ...], _Server] = {}
        self._shown_notices: Set[str] = set()
        self._is_closed = False

    def obtain(self, launch: Launch, copy: Optional[OwnCopy], done: Callable[[Optional[Start]], None]) -> None:
        """Ask for a fork that can become this task.

        `done` gets the function that starts the task warm, or None if it must run cold. `copy` says how to make the
        task's own folder.
        """
        if self._is_closed:
            return
        command = warm_commands.parse(launch.argv, launch.env)
        if not self._loop.adopts:
            self._run_cold("this system cannot hand a forked process over to the runner", done)
            return
        if command is None:
            self._run_cold("a command is not a plain `python SCRIPT`, `python -m` or `uv run`", done)
            return
        cwd, program = os.path.normpath(os.path.join(launch.cwd, command.folder)), command.interpreter[0]
        depends_on_folder = "run" in command.interpreter or ("/" in program and not program.startswith("/"))
        key = (*command.interpreter, command.env.get("PATH", ""), cwd if depends_on_folder else "")
        script = cwd, command.arguments[0]
        server = self._server_for(key, command.interpreter, script)
        if server is None:
            self._run_cold(f"the tasks have over {_MAX_SERVERS} different Pythons or lists of imports", done)
        elif depends_on_folder and copy:
            self._run_cold("the tasks do not share one Python environment", done)
        elif script in server.cold_scripts or server.deaths >= _MAX_DEATHS or not os.path.isdir(cwd):
            done(None)
        else:
            task = launch._replace(env={**launch.env, **command.env}, cwd=cwd)
            try:
                self._request_fork(server, task, command, copy, done, lambda: self.obtain(launch, copy, done))
            except OSError:  # Such as a Python that is missing, which a cold start explains.
                server.end()
                done(None)

    def close(self) -> None:
        self._is_closed = True
        for server in self._servers.values():
            server.end()

    def _server_for(self, key: Tuple[str, ...], interpreter: List[str], script: Tuple[str, str]) -> Optional[_Server]:
        """Return the interpreter's first server, unless that has said that the script needs other libraries."""
        server = self._get_or_add(key, interpreter, None)
        if server is None or script not in server.other_scripts:
            return server
        libraries = server.other_scripts[script]
        other = self._get_or_add((*key, "", *libraries), interpreter, libraries)
        if other and script in other.other_scripts:  # The script has been edited since.
            del other.other_scripts[script], server.other_scripts[script]
            return server
        return other

    def _get_or_add(
        self, key: Tuple[str, ...], interpreter: List[str], libraries: Optional[List[str]]
    ) -> Optional[_Server]:
        if key not in self._servers and len(self._servers) < _MAX_SERVERS:
            self._servers[key] = _Server(interpreter, libraries)
        return self._servers.get(key)

    def _start(self, server: _Server, task: Launch) -> socket.socket:
        """Start a server's process, and return its control socket.

        It gets its first task's variables and cores, so that imports see what a task's would.
        """
        code = payloads.boot(ascii(f"{self._folder}/{paths.RUNNER}"), "warm.forkserver")
        ours, theirs = socket.socketpair()
        markers = ("GPUHOP_TASK", calls.WORKER_VARIABLE)  # The server must not be stopped along with that task.
        server.env = {name: value for name, value in task.env.items() if name not in markers}
        with theirs, self._log() as log:
            launch = Launch([*server.interpreter, "-c", code], server.env, task.cwd, log.fd, (), task.cpus)
            server.pid = Spawner().start(launch._replace(input_fd=theirs.fileno()))
        self._loop.on_exit(server.pid, lambda code: None)
        server.control = ours
        return ours

    def _request_fork(
        self,
        server: _Server,
        task: Launch,
        command: warm_commands.Command,
        copy: Optional[OwnCopy],
        done: Callable[[Optional[Start]], None],
        retry: Callable[[], None],
    ) -> None:
        """Send a `ForkRequest` and handle the answers. `retry` is called if the request must be repeated."""
        control = server.control or self._start(server, task)
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(ConnectionError):  # A dead server shows as a socket that closes.
            _send_fds(control, [theirs.fileno()])
        is_answered, script = False, (task.cwd, command.arguments[0])

        def release(pid: int, launch: Launch) -> int:
            inputs = [] if launch.input_fd is None else [launch.input_fd]
            _send_fds(ours, [launch.log_fd, *inputs, *launch.keep_fds])
            return pid

        def on_message(message: Union[Learned, OtherLibraries, Forked, Refused]) -> None:
            nonlocal is_answered
            is_answered = True
            self._loop.cancel(give_up)
            if isinstance(message, Learned):
                fresh = (pair for pair in message.modules if pair[0].partition(".")[0] not in server.banned)
                server.learned.update(fresh)
                server.sets.setdefault(script, set()).update(message.sets)
                for name in message.large_libraries:
                    self._notify_once(
                        f"each task imports {name} itself, since the script does not begin by importing it. "
                        f"If every task needs it, add --preload {name}"
                    )
            elif self._is_closed:
                link.close()
            elif isinstance(message, OtherLibraries):
                server.learned_sent = 0  # It has not read the learned modules that came with this request.
                if server.libraries is None:
                    server.libraries = message.libraries
                elif server.libraries != message.libraries:
                    server.other_scripts[script] = message.libraries
                retry()
            elif isinstance(message, Forked):
                server.deaths = 0
                done(functools.partial(release, message.pid))
            else:
                self._refused(server, control, message, script, done, retry)

        def closed() -> None:
            ours.close()
            self._loop.cancel(give_up)
            if not is_answered and not self._is_closed:
                if server.control is control:
                    self._record_death(server)
                retry()

        def give_up() -> None:
            server.deaths = _MAX_DEATHS
            link.close()

        link = Link(self._loop, os.dup(ours.fileno()), os.dup(ours.fileno()), on_message, closed)
        self._loop.after(_TIMEOUT_SECONDS, give_up)
        names = task.env.keys() | server.env.keys()
        env = {name: task.env.get(name) for name in names if task.env.get(name) != server.env.get(name)}
        newly_learned = (
            list(server.learned.items())[server.learned_sent :] if len(server.learned) > server.learned_sent else []
        )
        server.learned_sent = len(server.learned)
        request = ForkRequest(
            interpreter=command.interpreter,
            mode=command.mode,
            arguments=command.arguments,
            folder=command.folder,
            redirects=command.redirects,
            env=env,
            cwd=task.cwd,
            cpus=task.cpus,
            copy=copy,
            has_input=task.input_fd is not None,
            libraries=server.libraries,
            left_to_tasks=server.left_to_tasks,
            sets=sorted(server.sets.get(script, ())),
            preload=self._preload,
            learned=newly_learned,
            banned=server.banned,
        )
        link.send(request)

    def _refused(
        self,
        server: _Server,
        control: socket.socket,
        message: Refused,
        script: Tuple[str, str],
        done: Callable[[Optional[Start]], None],
        retry: Callable[[], None],
    ) -> None:
        """Handle a refusal: try again without the library that is to blame, or else run the task cold."""
        library = message.learned_from
        if (library or message.must_restart) and server.control is control:
            server.end()
        if library:  # The rest is still worth having.
            server.banned.append(library)
            server.learned = {name: path for name, path in server.learned.items() if name.partition(".")[0] != library}
            self._notify_once(f"tasks import that part of {library} cold, since {message.reason}")
            retry()
            return
        if message.leave_to_tasks:
            server.left_to_tasks.append(message.leave_to_tasks)
            self._notify_once(
                f"tasks import {message.leave_to_tasks}, and what follows it, cold, since {message.reason}"
            )
            retry()
            return
        if message.must_restart:
            server.cold_scripts.add(script)
        self._run_cold(message.reason, done)

    def _record_death(self, server: _Server) -> None:
        """Count a server's death, and tell the user of it."""
        server.end()
        server.deaths += 1
        if server.deaths < _MAX_DEATHS:
            self._notify_once("the fork server died, and is replaced")
        else:
            self._notify_once("tasks run cold, since the fork server keeps dying or hangs. Its output is in warm.log")

    def _run_cold(self, why: Optional[str], done: Callable[[Optional[Start]], None]) -> None:
        """Have the task run cold, and tell the user why."""
        if why:
            self._notify_once(f"tasks run cold where {why}")
        done(None)

    def _notify_once(self, text: str) -> None:
        """Show the user a notice, unless it has been shown already or there have been too many."""
        if text not in self._shown_notices and len(self._shown_notices) < _MAX_NOTICES:
            self._shown_notices.add(text)
            self._notify(f"--warm: {text}")


def _send_fds(connection: socket.socket, fds: List[int]) -> None:
    connection.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds).tobytes())])
