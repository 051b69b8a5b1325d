"""These functions inspect the TCP sockets of this network namespace, as Linux lists them."""

import contextlib
import os
import socket
from typing import Iterator, NamedTuple, Optional, Set

from .files import read_bytes


class TcpSocket(NamedTuple):
    """This is one row of /proc/net/tcp or /proc/net/tcp6."""

    port: int
    peer_port: int  # 0 for a socket that listens.
    unread: int  # Bytes or, for a socket that listens, connections.
    uid: int
    inode: int  # 0 until a connection has been accepted, and after it has been closed.


def tcp_sockets() -> Iterator[TcpSocket]:
    """Yield every TCP socket, or nothing where there is no /proc."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for line in read_bytes(f"/proc/net/{table}").splitlines()[1:]:
                fields = line.split()
                port, peer_port, unread = (int(fields[at].partition(b":")[2], 16) for at in (1, 2, 4))
                yield TcpSocket(port, peer_port, unread, uid=int(fields[7]), inode=int(fields[9]))


def is_ours(connection: socket.socket) -> bool:
    """Tell whether a connection within this machine has reached a process of this user. Only Linux can say no."""
    if not os.path.exists("/proc/net/tcp"):
        return True
    own_port, port = connection.getsockname()[1], connection.getpeername()[1]
    # Until the connection is accepted, only the socket that listens has an owner.
    ends = [each for each in tcp_sockets() if each.port == port and each.inode and each.peer_port in (0, own_port)]
    return bool(ends) and all(each.uid == os.getuid() for each in ends)


def reserve_on_ipv6(port: int) -> Optional[socket.socket]:
    """Keep others from listening on that port of ::1, which a browser tries first for `localhost`."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6) as reserved:
        reserved.bind(("::1", port))
        return reserved.dup()
    return None


def has_unread_input(pid: int) -> bool:
    """Tell whether a TCP peer is waiting for this process."""
    inodes = _socket_inodes(pid)
    return bool(inodes) and any(each.unread and each.inode in inodes for each in tcp_sockets())


def _socket_inodes(pid: int) -> Set[int]:
    inodes = set()
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                target = os.readlink(f"/proc/{pid}/fd/{fd}")
                if target.startswith("socket:["):
                    inodes.add(int(target[len("socket:[") : -1]))
    return inodes
