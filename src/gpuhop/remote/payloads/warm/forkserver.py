"""Import the tasks' libraries once, and fork each task. `runner/agent/warm.py` describes the other end."""

import array
import atexit
import contextlib
import gc
import itertools
import os
import re
import signal
import socket
import sys
from typing import Dict, List, Optional, Set, Tuple

from ...system import wire
from . import forked, imports, modules
from .imports import CannotFork, NotShareable
from .learning import Learner
from .protocol import Forked, ForkRequest, Learned, OtherLibraries, Refused
from .scripts import ANY_VARIABLE, Script

_MAX_FDS = 64


def main() -> None:
    control = socket.socket(fileno=os.dup(0), family=socket.AF_UNIX)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _Server().serve(control)


class _Server:
    """The server reads each `ForkRequest`, imports what its script needs, and forks the task."""

    def __init__(self) -> None:
        self._adds_folder = sys.path[:1] == [""]
        if self._adds_folder:
            del sys.path[0]
        self._own_folders = [path for path in sys.path if not modules.is_library("", path + "/")]
        self._libraries = imports.Libraries()
        self._scripts: Dict[Tuple[str, str, float], Script] = {}
        self._learned: Set[str] = set()
        self._loaded: Set[str] = set()  # The modules that are imported here.

    def serve(self, control: socket.socket) -> None:
        for fds in iter(lambda: _receive_fds(control), []):
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            task_socket = socket.socket(fileno=fds[0], family=socket.AF_UNIX)
            with task_socket.makefile("rb") as reader:
                received = reader.readline()
            request = wire.from_line(received[len(wire.MARK) :]) if received.endswith(b"\n") else None
            script = self._make_ready(request, task_socket) if request else None
            if request and script and not os.fork():
                control.close()
                if os.fork():  # The task is now an orphan, which the agent adopts. So it outlives this server.
                    os._exit(0)
                self._become_task(request, script, task_socket)
            task_socket.close()
        atexit._run_exitfuncs()
        os._exit(0)

    def _become_task(self, request: ForkRequest, script: Script, task_socket: socket.socket) -> None:
        """Send the agent this fork's PID, wait for the task's descriptors, and run the task. This never returns."""
        os.setpgid(0, 0)
        pid = os.getpid()
        _send(task_socket, Forked(pid))
        fds = _receive_fds(task_socket)
        if not fds:
            os._exit(0)

        count = len(self._loaded)
        learner = Learner(self._loaded, () if request.left_to_tasks else script.certain)

        def report(written: Set[str]) -> None:
            if os.getpid() == pid and (written or len(sys.modules) > count):
                large = learner.large_libraries(script.named.difference(script.certain))
                _send(task_socket, Learned(learner.lazy_imports(), sorted(written), large))

        self._libraries.renew_generators()
        forked.run(request, fds, self._adds_folder, learner, report)

    def _make_ready(self, request: ForkRequest, task_socket: socket.socket) -> Optional[Script]:
        """Import what the task needs, and return its script. Or tell the agent why it cannot be forked here."""
        try:
            folder = forked.first_folder(request.mode, request.arguments[0], request.cwd) or request.cwd
            script = self._analyse_script(request, folder)
            if script.libraries != request.libraries:  # Another script's imports must not affect this task.
                _send(task_socket, OtherLibraries(script.libraries))
                return None
            self._prepare(request, script, folder)
        except CannotFork as error:
            top = error.module.partition(".")[0]
            library = top if error.module in self._learned else None
            is_left = isinstance(error, NotShareable) and not library and error.module in script.first
            if isinstance(error, NotShareable):
                atexit._run_exitfuncs()
            _send(task_socket, Refused(str(error), error.must_restart, library, top if is_left else None))
            if error.must_restart or library:
                signal.pause()  # Until the agent, which has now been told why, ends this process.
            return None
        return script

    def _prepare(self, request: ForkRequest, script: Script, folder: str) -> None:
        """Import the script's libraries, and raise CannotFork if a fork would differ from a fresh Python."""
        libraries = self._libraries
        gc.disable()  # It would go over the growing heap again and again.
        try:
            self._import_first(request, script, folder)
            self._import_lazy_parts(request, script)
        finally:
            gc.enable()
        libraries.check_variables(request.env)
        script.sets.update(request.sets)
        libraries.check_script(script, self._learned)
        if self._adds_folder:
            libraries.check_folder(folder)
        sys.stdout.flush()
        sys.stderr.flush()

    def _import_first(self, request: ForkRequest, script: Script, folder: str) -> None:
        """Import the modules that the script begins with, and those of `--preload`."""
        for name in itertools.takewhile(lambda name: name.partition(".")[0] not in request.left_to_tasks, script.first):
            self._libraries.load(name)
        if request.preload:
            sys.path.insert(0, folder)
            for name in request.preload:
                self._libraries.load(name, is_preload=True)
            self._libraries.classify_generators()
            sys.path.remove(folder)
        self._finish_imports("")

    def _import_lazy_parts(self, request: ForkRequest, script: Script) -> None:
        """Import the parts of libraries that earlier tasks were seen to import on first use."""
        lazy_imports = list(request.learned)
        # An optimiser imports this at its first use, and it takes as long as PyTorch itself.
        if (
            "torch" in sys.modules
            and ANY_VARIABLE not in script.sets
            and "torch._dynamo" not in sys.modules
            and re.search("optim|compile", script.text)
        ):
            lazy_imports = [("torch._dynamo", None), *lazy_imports]
        for name, path in lazy_imports:
            if name not in sys.modules and name.partition(".")[0] not in request.banned:
                self._learned.add(name)
                self._libraries.load_lazy_part(name, path)
        self._finish_imports(lazy_imports[-1][0] if lazy_imports else "")

    def _finish_imports(self, last: str) -> None:
        """Check that a fork still works, and freeze the new objects. `last` is the module to blame if it does not."""
        self._libraries.check_forkable(last)
        self._libraries.classify_generators()
        if len(sys.modules) != len(self._loaded):
            self._loaded = set(sys.modules)
            if hasattr(gc, "freeze"):
                gc.freeze()  # So that no task's collection goes over these, and copies their pages.

    def _analyse_script(self, request: ForkRequest, folder: str) -> Script:
        """Return the analysis of the request's script, which is cached until the script changes."""
        mode, target = request.mode, request.arguments[0]
        path = os.path.join(request.cwd, target)
        if mode == "script" and (not os.path.isfile(path) or path.endswith((".pyc", ".pyz", ".zip"))):
            raise CannotFork("")
        key = request.cwd, target, os.path.getmtime(path) if mode == "script" else 0.0
        if key not in self._scripts:
            if len(self._scripts) > 100:
                self._scripts.clear()
            self._scripts[key] = Script(mode, target, request.cwd, [folder, *self._own_folders])
        if "run" in request.interpreter and "# /// script" in self._scripts[key].text:
            raise CannotFork("a script asks uv for an environment of its own")
        return self._scripts[key]


def _send(task_socket: socket.socket, message: object) -> None:
    with contextlib.suppress(OSError):
        task_socket.sendall(wire.to_line(message))


def _receive_fds(connection: socket.socket) -> List[int]:
    """Return the next descriptors that arrive, or an empty list once the other end has closed."""
    fds = array.array("i")
    with contextlib.suppress(OSError):
        for _, _, data in connection.recvmsg(1, socket.CMSG_SPACE(_MAX_FDS * fds.itemsize))[1]:
            fds.frombytes(data)
    return list(fds)
