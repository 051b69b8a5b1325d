"""The agent's part: hold the socket, and start the doorman when somebody knocks."""

import contextlib
import os
import socket
import sys
from typing import Callable, List

from ...jobdir import paths
from ...system import files
from ...system.files import Json
from ...system.loop import Loop
from ...system.spawn import Launch, Spawner
from ..orphans import START_VARIABLE, owner_name

_PAUSE_SECONDS = 1.0


class AttachListener:
    def __init__(
        self, loop: Loop, opening: Json, get_launch: Callable[[], Launch], left: Callable[[int], None]
    ) -> None:
        """`get_launch` gives the variables and the folder of a visitor. `left` hears that the job's own shell has ended."""
        self._loop = loop
        self._opening = opening
        self._get_launch = get_launch
        self._left = left
        self._listeners: List[socket.socket] = []
        owner = owner_name(opening["job"]["id"], opening["start"])
        self._address = f"/tmp/gpuhop-door-{owner}-{os.urandom(4).hex()}"
        self._path = f"{opening['folder']}/{paths.attach_address(opening['start'], opening['node'])}"

    def open(self) -> None:
        facts = {
            "socket": self._address,
            "host": os.uname().nodename,
            "slurm_job": os.environ.get("SLURM_JOB_ID"),
            "slurm_node": self._opening["name"] or os.environ.get("SLURMD_NODENAME"),
        }
        self._listeners.append(socket.socket(socket.AF_UNIX))
        self._listeners[0].bind(self._address)
        os.chmod(self._address, 0o600)
        if self._opening["job"]["target_kind"] == "runai":  # Its command carries ports, and no standard input.
            self._listeners.append(socket.socket())
            self._listeners[1].bind(("127.0.0.1", 0))
            facts.update(port=self._listeners[1].getsockname()[1], token=os.urandom(16).hex())
        for listener in self._listeners:
            listener.listen(16)
        files.write_atomically(self._path, files.pack(facts), sync=False, mode=0o600)
        self._await_connection()

    def close(self) -> None:
        self._loop.cancel(self._await_connection)
        while self._listeners:
            self._loop.forget(self._listeners[-1].fileno())
            self._listeners.pop().close()
        for path in (self._address, self._path):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _await_connection(self) -> None:
        for listener in self._listeners:
            self._loop.on_readable(listener.fileno(), self._start_server)

    def _start_server(self) -> None:
        import tempfile

        fds = [listener.fileno() for listener in self._listeners]
        for fd in fds:
            self._loop.forget(fd)
        brief = {key: self._opening.get(key) for key in ("folder", "start", "wrap", "step")}
        job, is_in_image = self._opening["job"], bool(self._opening["settings"]["image"])
        brief.update(door=self._path, fds=fds, job=job["id"], is_in_image=is_in_image)
        reader, writer = os.pipe()
        try:
            get_launch = self._get_launch()
            argv = [sys.executable, "-I", "-S", f"{brief['folder']}/{paths.RUNNER}", "door"]
            env = {**os.environ, START_VARIABLE: get_launch.env[START_VARIABLE]}
            with tempfile.TemporaryFile() as file:  # Not the command line: secrets are among the variables.
                file.write(files.dumps(dict(brief, workdir=get_launch.cwd, env=get_launch.env)))
                file.seek(0)
                pid = Spawner().start(Launch(argv, env, "/", 2, fds, input_fd=file.fileno(), output_fd=writer))
        except OSError:  # A visitor must not cost the job its life.
            os.close(reader)
            self._loop.after(_PAUSE_SECONDS, self._await_connection)
            return
        finally:
            os.close(writer)
        self._loop.on_readable(reader, lambda: self._hear(reader))
        self._loop.on_exit(pid, lambda code: self._loop.after(_PAUSE_SECONDS, self._await_connection))

    def _hear(self, reader: int) -> None:
        said = os.read(reader, 100).split()
        self._loop.forget(reader)
        os.close(reader)
        if said:
            self._left(int(said[0]))
