"""These functions reach an attach socket on this machine, directly or as a relay that `srun` runs."""

import base64
import contextlib
import os
import socket
import sys
from typing import Optional

from .mux import CHUNK_BYTES, in_background

# srun holds back half a line, and a site's prolog may print lines of its own.
_MARK = b"@door "


def is_here(address: str) -> bool:
    """Tell whether the socket is on this machine and is this user's.

    In /tmp, one of the same name could be anyone's.
    """
    try:
        return os.stat(address).st_uid == os.getuid()
    except OSError:
        return False


def connect(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection


def to_line(data: bytes) -> bytes:
    """Encode data as one marked line, which passes through `srun` unchanged."""
    return _MARK + base64.b64encode(data) + b"\n"


def from_line(line: bytes) -> Optional[bytes]:
    """Decode a line that `to_line` made. Return None for any other line."""
    return base64.b64decode(line.partition(_MARK)[2]) if _MARK in line and line.endswith(b"\n") else None


def relay_lines(address: str) -> None:
    """Relay between the socket and encoded lines on standard input and output, and exit when either ends."""
    if not is_here(address):
        sys.exit(f"the job's socket, {address}, is not on {os.uname().nodename}")
    connection = connect(address)

    def copy_to_socket() -> None:
        with contextlib.suppress(OSError):
            for line in sys.stdin.buffer:
                connection.sendall(from_line(line) or b"")
        os._exit(0)

    in_background(copy_to_socket)
    with contextlib.suppress(OSError):
        for data in iter(lambda: connection.recv(CHUNK_BYTES), b""):
            sys.stdout.buffer.write(to_line(data))
            sys.stdout.buffer.flush()
    os._exit(0)
