"""A network namespace with only loopback, and ports relayed into and out of it."""

import contextlib
import ctypes
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

CLONE_NEWNET = 0x40000000
LOOPBACK = "127.0.0.1"


class Network:
    def __init__(self):
        # One thread lives in the namespace. A socket stays where it was made, whichever thread uses it.
        self._inside = ThreadPoolExecutor(max_workers=1)
        self.path = self._inside.submit(_enter_new_namespace).result()
        self._sockets = set()

    def publish(self, port):
        """The port outside that now leads to `port` inside."""
        return self._listen(socket.socket(), 0, self._socket_inside, port)

    def let_out(self, port):
        """Makes `port` outside reachable from inside, at the same address."""
        self._listen(self._socket_inside(), port, socket.socket, port)

    def close(self):
        self._inside.shutdown()
        for each in list(self._sockets):
            _shut(each)

    def _socket_inside(self):
        return self._inside.submit(socket.socket).result()

    def _listen(self, listener, port, new_socket, target):
        def accept():
            with listener, contextlib.suppress(OSError):
                while True:
                    _background(self._relay, listener.accept()[0], new_socket, target)

        listener.bind((LOOPBACK, port))
        listener.listen(128)
        self._sockets.add(listener)
        _background(accept)
        return listener.getsockname()[1]

    def _relay(self, near, new_socket, target):
        # RuntimeError: the namespace was closed meanwhile.
        with near, contextlib.suppress(OSError, RuntimeError), new_socket() as far:
            far.connect((LOOPBACK, target))
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.update((near, far))
            back = _background(_copy, far, near)
            _copy(near, far)
            back.join()
            self._sockets.difference_update((near, far))


def _enter_new_namespace():
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    subprocess.run(["ip", "link", "set", "lo", "up"], env={"PATH": "/usr/sbin:/usr/bin"}, check=True)
    return f"/proc/{threading.get_native_id()}/ns/net"


def _background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _copy(source, sink):
    try:
        while data := source.recv(1 << 18):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        _shut(source)
        _shut(sink)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
