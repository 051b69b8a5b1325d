"""This module finds a free MASTER_PORT for each slot."""

import os
import socket
import sys
from typing import Optional

from .errors import GpuhopError

# Below the kernel's ephemeral range, so that no outgoing connection takes it before the task does.
_PORTS = range(20000, 29400)


class Port:
    """A `Port` holds one slot's TCP port number, and reserves it against other slots and jobs."""

    def __init__(self) -> None:
        self._number = 0
        self._reservation: Optional[socket.socket] = None

    def free_number(self) -> int:
        """Return a free port. It is the same as last time, unless something has taken that since."""
        if self._number and _can_bind(self._number):
            return self._number
        first = int.from_bytes(os.urandom(2), "big")
        for step in range(len(_PORTS)):
            number = _PORTS[(first + step) % len(_PORTS)]
            if _can_bind(number) and self._reserve(number):
                self._number = number
                return number
        raise GpuhopError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free for MASTER_PORT")

    def _reserve(self, number: int) -> bool:
        """Reserve the number, and tell whether that worked. Other slots see it as a Linux abstract socket name."""
        if sys.platform != "linux":
            return True
        reservation = socket.socket(socket.AF_UNIX)
        try:
            reservation.bind(f"\0gpuhop-port-{number}")
        except OSError:
            reservation.close()
            return False
        if self._reservation:
            self._reservation.close()
        self._reservation = reservation
        return True


def _can_bind(number: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", number))
        except OSError:
            return False
    return True
