"""Ports of a job, on this machine's loopback address."""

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
_RECONNECT_SECONDS = 30.0  # For which a browser's request waits.


@dataclass
class Tunnel:
    service: str | None
    argument: str = ""
    wanted: int = 0
    port: int = 0  # The job's.
    local: int = 0
    path: str = ""

    @property
    def url(self) -> str:
        return f"http://localhost:{self.local}{self.path}"


def wanted_by(settings: Settings, origin: str | None) -> list[Tunnel]:
    project = os.path.basename(paths.project_root(origin)) if origin else "project"
    services = {"jupyter": settings.jupyter and (project or "project"), "tensorboard": settings.tensorboard}
    found = [Tunnel(name, argument, _USUAL_PORTS[name]) for name, argument in services.items() if argument]
    return found + [Tunnel(None, "", local, port) for local, port in dict.fromkeys(map(tuple, settings.port))]


class Tunnels:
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
        self._served: object = None
        self._reserved: list[socket.socket | None] = []
        self._trouble = ""
        self._retry_at = 0.0

    def tend(self, status: Status) -> None:
        """Call this with every status. It connects once the job runs, and again after a break."""
        if self._served and not self._connection.is_open:
            self._served = None
            if not status.has_ended and not (
                self._connection.multiplexer and self._connection.multiplexer.has_heard_bye
            ):
                self._complain("the connection to the job's ports is broken; reconnecting")
        if self._served or time.monotonic() < self._retry_at:
            return
        try:
            if self._connection.try_to_open(status):
                self.open()
        except LoginFailed:
            raise
        except GpuhopError as error:
            self._retry_at = time.monotonic() + 3
            self._complain(f"warning: the job's ports cannot be reached yet: {error}")

    def open(self) -> None:
        """The entrance must be open. A service that cannot start is dropped, with a warning."""
        for tunnel in list(self.tunnels):
            before = tunnel.url
            if tunnel.service and not self._start(tunnel):
                self.tunnels.remove(tunnel)
                continue
            if not tunnel.local:
                self._listen(tunnel)
            if tunnel.url != before:
                self._announce(tunnel)
        if self._trouble:
            self._say("the job's ports are connected")
        self._served, self._trouble = self._connection.multiplexer, ""

    @property
    def _is_here(self) -> bool:
        return self._connection.handle.backend.kind.is_local and self._connection.shares_our_ports

    def _start(self, tunnel: Tunnel) -> bool:
        if not tunnel.local:
            self._say(f"starting {tunnel.service}")
        try:
            facts = self._connection.ask({"wants": "service", "name": tunnel.service, "argument": tunnel.argument})
        except GpuhopError as error:
            if not self._connection.is_open:
                raise
            self._say(f"warning: {error}")
            return False
        if "warning" in facts:
            self._say(f"warning: {facts['warning']}")
        tunnel.port, tunnel.path = facts["port"], facts["path"]
        return True

    def _listen(self, tunnel: Tunnel) -> None:
        if self._is_here and (tunnel.service or tunnel.wanted == tunnel.port):
            tunnel.local = tunnel.port
            return
        # On the job's own machine, its server would find the port taken.
        theirs = [each.port for each in self.tunnels] if self._connection.shares_our_ports else []
        nearby = range(tunnel.wanted, min(tunnel.wanted + _NEARBY_PORTS, 65536))
        listener = next(filter(None, map(_bind, [*(port for port in nearby if port not in theirs), 0])), None)
        if listener is None:
            raise GpuhopError("no port is free on this machine's loopback address")
        tunnel.local = listener.getsockname()[1]
        self._reserved.append(sockets.reserve_on_ipv6(tunnel.local))
        mux.in_background(self._accept, listener, tunnel)

    def _accept(self, listener: socket.socket, tunnel: Tunnel) -> None:
        while True:
            try:
                mux.in_background(self._carry, listener.accept()[0], tunnel)
            except OSError:
                time.sleep(0.5)

    def _carry(self, connection: socket.socket, tunnel: Tunnel) -> None:
        until = time.monotonic() + _RECONNECT_SECONDS
        while not self._connection.is_open and time.monotonic() < until:
            time.sleep(0.1)
        mux.splice(self._connection.open({"wants": "port", "port": tunnel.port}), connection)

    def _complain(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._say(trouble)
        self._trouble = trouble


def _bind(port: int) -> socket.socket | None:
    """`localhost` may also mean ::1, where another server would answer in our place."""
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
