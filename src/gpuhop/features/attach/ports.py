"""This module forwards a job's ports to this machine's loopback address."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...config import paths
from ...model.status import Status
from ...remote.attach import mux
from ...remote.jobdir.spec import Settings
from ...remote.system import sockets
from ...remote.system.errors import GpuhopError
from ...transport import LoginFailed
from .connection import AttachConnection

_USUAL_PORTS = {"jupyter": 8888, "tensorboard": 6006}
_NEARBY_PORTS = 20
_RECONNECT_SECONDS = 30.0  # How long a browser's request waits for a dropped connection to return.


@dataclass
class Tunnel:
    """A `Tunnel` is one forwarded port: that of a service which gpuhop starts, or with no service, a plain one."""

    service: str | None
    argument: str = ""
    wanted: int = 0  # The local port to try first.
    port: int = 0  # The job's.
    local: int = 0  # This machine's, or 0 until it is chosen.
    path: str = ""

    @property
    def url(self) -> str:
        return f"http://localhost:{self.local}{self.path}"


def tunnels_for(settings: Settings, origin: str | None) -> list[Tunnel]:
    """Return the tunnels that the settings ask for. `origin` is the folder that the job was submitted from."""
    project = os.path.basename(paths.project_root(origin)) if origin else "project"
    tunnels = []
    if settings.jupyter:
        tunnels.append(Tunnel("jupyter", project or "project", _USUAL_PORTS["jupyter"]))
    if settings.tensorboard:
        tunnels.append(Tunnel("tensorboard", settings.tensorboard, _USUAL_PORTS["tensorboard"]))
    return tunnels + [Tunnel(None, "", local, port) for local, port in dict.fromkeys(map(tuple, settings.port))]


class Tunnels:
    """`Tunnels` keeps a job's ports forwarded, and calls `announce` with each tunnel whose URL is new."""

    def __init__(
        self,
        connection: AttachConnection,
        tunnels: list[Tunnel],
        announce: Callable[[Tunnel], None],
        say: Callable[[str], None],
    ) -> None:
        self.tunnels = tunnels
        self._connection = connection
        self._announce = announce
        self._say = say
        self._current_multiplexer: object = None
        self._reserved: list[socket.socket | None] = []
        self._last_problem = ""
        self._retry_at = 0.0

    def reconcile(self, status: Status) -> None:
        """Connect once the job runs, and again after the connection drops. Call this with every status."""
        if self._current_multiplexer and not self._connection.is_open:
            self._current_multiplexer = None
            if not status.has_ended and not (
                self._connection.multiplexer and self._connection.multiplexer.has_received_bye
            ):
                self._report_problem("the connection to the job's ports is broken; reconnecting")
        if self._current_multiplexer or time.monotonic() < self._retry_at:
            return
        try:
            if self._connection.try_to_open(status):
                self.open()
        except LoginFailed:
            raise
        except GpuhopError as error:
            self._retry_at = time.monotonic() + 3
            self._report_problem(f"warning: the job's ports cannot be reached yet: {error}")

    def open(self) -> None:
        """Start the services, and listen on the local ports. The connection must be open.

        A service that cannot start is dropped, with a warning.
        """
        for tunnel in list(self.tunnels):
            before = tunnel.url
            if tunnel.service and not self._start(tunnel):
                self.tunnels.remove(tunnel)
                continue
            if not tunnel.local:
                self._listen(tunnel)
            if tunnel.url != before:
                self._announce(tunnel)
        if self._last_problem:
            self._say("the job's ports are connected")
        self._current_multiplexer, self._last_problem = self._connection.multiplexer, ""

    @property
    def _shares_job_ports(self) -> bool:
        """Tell whether the job is local and shares this process's ports, so that they need no forwarding."""
        return self._connection.handle.backend.kind.is_local and self._connection.shares_our_ports

    def _start(self, tunnel: Tunnel) -> bool:
        """Have the job start a tunnel's service, and tell whether it did."""
        if not tunnel.local:
            self._say(f"starting {tunnel.service}")
        try:
            reply = self._connection.ask({"wants": "service", "name": tunnel.service, "argument": tunnel.argument})
        except GpuhopError as error:
            if not self._connection.is_open:
                raise
            self._say(f"warning: {error}")
            return False
        if "warning" in reply:
            self._say(f"warning: {reply['warning']}")
        tunnel.port, tunnel.path = reply["port"], reply["path"]
        return True

    def _listen(self, tunnel: Tunnel) -> None:
        """Give a tunnel its local port: the wanted one, or one near it, or any that is free."""
        if self._shares_job_ports and (tunnel.service or tunnel.wanted == tunnel.port):
            tunnel.local = tunnel.port
            return
        # On the job's own machine, avoid its ports, or its server would find them taken.
        job_ports = [each.port for each in self.tunnels] if self._connection.shares_our_ports else []
        nearby = range(tunnel.wanted, min(tunnel.wanted + _NEARBY_PORTS, 65536))
        candidates = [port for port in nearby if port not in job_ports] + [0]  # 0 lets the system choose.
        listener = next(filter(None, map(_bind, candidates)), None)
        if listener is None:
            raise GpuhopError("no port is free on this machine's loopback address")
        tunnel.local = listener.getsockname()[1]
        self._reserved.append(sockets.reserve_on_ipv6(tunnel.local))
        mux.in_background(self._accept, listener, tunnel)

    def _accept(self, listener: socket.socket, tunnel: Tunnel) -> None:
        while True:
            try:
                mux.in_background(self._relay, listener.accept()[0], tunnel)
            except OSError:
                time.sleep(0.5)

    def _relay(self, connection: socket.socket, tunnel: Tunnel) -> None:
        """Relay one local connection to the job's port. If the job is disconnected, wait a while for it first."""
        deadline = time.monotonic() + _RECONNECT_SECONDS
        while not self._connection.is_open and time.monotonic() < deadline:
            time.sleep(0.1)
        mux.splice(self._connection.open({"wants": "port", "port": tunnel.port}), connection)

    def _report_problem(self, problem: str) -> None:
        """Print a problem, unless it is the one that was printed last."""
        if problem != self._last_problem:
            self._say(problem)
        self._last_problem = problem


def _bind(port: int) -> socket.socket | None:
    """Listen on a port of 127.0.0.1, or return None if it is taken.

    It also counts as taken if a server has it on ::1, since `localhost` may mean that address.
    """
    with contextlib.suppress(OSError), socket.create_connection(("::1", port), 1):
        return None
    listener = socket.socket()
    try:
        if os.uname().sysname == "Linux":  # Elsewhere this would share a port that is in use.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen(64)
    except OSError:
        listener.close()
        return None
    return listener
