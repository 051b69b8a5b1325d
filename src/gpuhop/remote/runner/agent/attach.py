"""The agent listens on the attach socket, and starts the attach server when the first client connects."""

import contextlib
import os
import socket
import sys
from typing import Callable, List

from ... import schedulers
from ...attach.address import AttachAddress, AttachConfig
from ...jobdir import paths
from ...system import files, wire
from ...system.loop import Loop
from ...system.spawn import Launch, Spawner
from ..messages import AgentConfig
from ..orphans import START_VARIABLE, owner_name

_PAUSE_SECONDS = 1.0


class AttachListener:
    """This owns a node's attach socket, and its port if the job needs one."""

    def __init__(
        self, loop: Loop, config: AgentConfig, get_launch: Callable[[], Launch], on_shell_ended: Callable[[int], None]
    ) -> None:
        """Choose the socket's address, without opening it.

        `get_launch` returns the variables and the folder for an attached client's programs. `on_shell_ended` gets the
        exit code when the job's own shell has ended.
        """
        self._loop = loop
        self._config = config
        self._get_launch = get_launch
        self._on_shell_ended = on_shell_ended
        self._listeners: List[socket.socket] = []
        self._token = os.urandom(16).hex() if config.attach_by_port else None
        owner = owner_name(config.job.id, config.start)
        self._address = f"/tmp/gpuhop-door-{owner}-{os.urandom(4).hex()}"
        self._path = f"{config.folder}/{paths.attach_address(config.start, config.node)}"

    def open(self) -> None:
        """Listen, and store the address in the job folder."""
        config = self._config
        allocation = schedulers.load(config.scheduler).allocation(os.environ) if config.scheduler else None
        node = config.node_name or (allocation.node if allocation else None)
        address = AttachAddress(
            self._address, os.uname().nodename, config.allocation_id or None, node, config.scheduler
        )
        self._listeners.append(socket.socket(socket.AF_UNIX))
        self._listeners[0].bind(self._address)
        os.chmod(self._address, 0o600)
        if config.attach_by_port:
            self._listeners.append(socket.socket())
            self._listeners[1].bind(("127.0.0.1", 0))
            address = address._replace(port=self._listeners[1].getsockname()[1], token=self._token)
        for listener in self._listeners:
            listener.listen(16)
        files.write_atomically(self._path, files.pack(address._asdict()), sync=False, mode=0o600)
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
        """Start the attach server, and hand it the listening sockets. Listen again if it exits."""
        import tempfile

        fds = [listener.fileno() for listener in self._listeners]
        for fd in fds:
            self._loop.forget(fd)
        reader, writer = os.pipe()
        try:
            launch = self._get_launch()
            argv = [sys.executable, "-I", "-S", f"{self._config.folder}/{paths.RUNNER}", "door"]
            env = {**os.environ, START_VARIABLE: launch.env[START_VARIABLE]}
            with tempfile.TemporaryFile() as file:  # Not the command line: secrets are among the variables.
                wire.write(file, self._attach_config(fds, launch))
                file.seek(0)
                pid = Spawner().start(Launch(argv, env, "/", 2, fds, input_fd=file.fileno(), output_fd=writer))
        except OSError:  # A client that attaches must not make the job fail.
            os.close(reader)
            self._loop.after(_PAUSE_SECONDS, self._await_connection)
            return
        finally:
            os.close(writer)
        self._loop.on_readable(reader, lambda: self._read_shell_exit(reader))
        self._loop.on_exit(pid, lambda code: self._loop.after(_PAUSE_SECONDS, self._await_connection))

    def _attach_config(self, fds: List[int], launch: Launch) -> AttachConfig:
        config = self._config
        return AttachConfig(
            folder=config.folder,
            start=config.start,
            job_id=config.job.id,
            fds=fds,
            token=self._token,
            workdir=launch.cwd,
            env=dict(launch.env),
            is_in_image=bool(config.settings.image),
            task_container=config.task_container,
            launch_prefix=config.launch_prefix,
        )

    def _read_shell_exit(self, reader: int) -> None:
        """Read the exit code of the job's own shell, if the attach server has printed one."""
        output = os.read(reader, 100).split()
        self._loop.forget(reader)
        os.close(reader)
        if output:
            self._on_shell_ended(int(output[0]))
