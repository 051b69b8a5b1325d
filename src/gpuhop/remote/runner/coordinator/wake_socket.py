"""A client on the coordinator's host wakes it through a socket, and is woken in turn, so that neither has to poll."""

import contextlib
import os
import socket
from typing import Callable, List

from ...jobdir import paths
from ...jobdir.starts import Start
from ...system import files
from ...system.loop import Loop


class WakeSocket:
    """This listens for clients. The bytes that pass mean only that the job folder has changed."""

    def __init__(self, loop: Loop, start: Start, on_wake: Callable[[], None]) -> None:
        self._loop = loop
        self._on_wake = on_wake
        self._address = f"/tmp/gpuhop-wake-{os.urandom(8).hex()}"
        self._path = f"{start.folder}/{paths.wake_address(start.name)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self.clients: List[socket.socket] = []
        with contextlib.suppress(OSError):  # Then both sides poll.
            self._listener.bind(self._address)
            os.chmod(self._address, 0o600)
            self._listener.listen(16)
            files.write_atomically(self._path, files.pack({"socket": self._address}), sync=False, mode=0o600)
            loop.on_readable(self._listener.fileno(), self._accept)

    def wake_clients(self) -> None:
        for client in self.clients:
            with contextlib.suppress(OSError):  # A client whose socket is full has been woken already.
                client.send(b"!")

    def close(self) -> None:
        for each in [self._listener, *self.clients]:
            self._loop.forget(each.fileno())
            each.close()
        self.clients = []
        for path in (self._address, self._path):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _accept(self) -> None:
        client, _ = self._listener.accept()
        client.setblocking(False)
        self.clients.append(client)
        self._loop.on_readable(client.fileno(), lambda: self._read(client))
        self._on_wake()

    def _read(self, client: socket.socket) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = client.recv(1 << 16)
        if not data:
            self._loop.forget(client.fileno())
            self.clients.remove(client)
            client.close()
        self._on_wake()
