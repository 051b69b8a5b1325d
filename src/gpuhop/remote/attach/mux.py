"""This module carries many channels over one stream, between a client and a job's attach server.

A frame is a channel's number, a kind, a length and that many bytes. Each side may have only so many frames of a channel
on their way, so a stalled download holds up no terminal.
"""

import contextlib
import itertools
import os
import queue
import socket
import struct
import threading
import time
from typing import IO, Callable, Dict, Optional, Tuple

from ..system.files import Json, dumps, loads, read_bytes

HELLO = b"gpuhop door 1\n"
OPEN, DATA, ERRORS, END, MESSAGE, CLOSE, TAKEN, PING, BYE = range(9)
CHUNK_BYTES = 1 << 16
PING_SECONDS = 4.0
_SILENCE_SECONDS = 40.0
_FRAMES_IN_FLIGHT = 32
_HEADER = struct.Struct("!IBI")


class Channel:
    """A channel is one two-way sequence of frames, with its own flow control."""

    def __init__(self, multiplexer: "Multiplexer", number: int) -> None:
        self.multiplexer = multiplexer
        self._number = number
        self._inbox: "queue.Queue[Tuple[int, bytes]]" = queue.Queue()
        self._credit = threading.Semaphore(_FRAMES_IN_FLIGHT)
        self.is_closed = False

    def send(self, kind: int, data: bytes = b"") -> bool:
        """Send a frame, once flow control allows it. Return False if the channel is closed."""
        self._credit.acquire()
        if self.is_closed:
            self._credit.release()
            return False
        self.multiplexer.post(self._number, kind, data)
        return True

    def send_message(self, message: Json) -> bool:
        """Send a JSON message. Return False if the channel is closed."""
        return self.send(MESSAGE, dumps(message))

    def receive(self) -> Tuple[int, bytes]:
        """Wait for the next frame, and return its kind and data. After the last one, every call returns CLOSE."""
        kind, data = self._inbox.get()
        if kind == CLOSE:
            self._inbox.put((CLOSE, b""))
        else:
            self.multiplexer.post(self._number, TAKEN)
        return kind, data

    def pump(self, read: Callable[[int], bytes], kind: int = DATA) -> None:
        """Send all that there is to read."""
        with contextlib.suppress(OSError):
            for data in iter(lambda: read(CHUNK_BYTES), b""):
                if not self.send(kind, data):
                    return

    def close(self) -> None:
        if not self.is_closed:
            self.multiplexer.post(self._number, CLOSE)
            self.arrive(CLOSE, b"")

    def arrive(self, kind: int, data: bytes) -> None:
        """Take a frame that the multiplexer has read for this channel."""
        if kind == CLOSE:
            self.is_closed = True
            self.multiplexer.channels.pop(self._number, None)
        if kind in (TAKEN, CLOSE):
            self._credit.release()
        if kind != TAKEN:
            self._inbox.put((kind, data))


class Multiplexer:
    """A multiplexer is one end of the stream. Only the client opens channels."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes], hang_up: Callable[[], object]) -> None:
        self._reader = reader
        self._writer = writer
        self._hang_up = hang_up
        self._outbox: "queue.Queue[Optional[bytes]]" = queue.Queue()
        self._numbers = itertools.count(1)
        self._received_at = time.monotonic()
        self.channels: Dict[int, Channel] = {}
        self.is_down = threading.Event()
        self.has_received_bye = False
        self.has_been_used = False

    @property
    def silent_for(self) -> float:
        """Return the seconds since the last frame arrived."""
        return time.monotonic() - self._received_at

    def open(self, request: Json) -> Channel:
        number = next(self._numbers)
        channel = self.channels[number] = Channel(self, number)
        self.post(number, OPEN, dumps(request))
        if self.is_down.is_set():
            channel.close()
        return channel

    def post(self, number: int, kind: int, data: bytes = b"") -> None:
        """Queue a frame for sending, without flow control."""
        self.has_been_used = self.has_been_used or kind == DATA
        self._outbox.put(_HEADER.pack(number, kind, len(data)) + data)

    def run(self, on_open: Callable[[Channel, Json], None] = lambda channel, request: channel.close()) -> None:
        """Read and route frames until the stream ends or goes silent. `on_open` gets a thread of its own."""
        in_background(self._write)
        in_background(self._keep_alive)
        with contextlib.suppress(OSError, ValueError, struct.error):
            while True:
                number, kind, size = _HEADER.unpack(self._reader.read(_HEADER.size))
                data, self._received_at = self._reader.read(size), time.monotonic()
                if len(data) < size:
                    break
                self.has_received_bye = self.has_received_bye or kind == BYE
                self.has_been_used = self.has_been_used or kind == DATA
                if kind == OPEN:
                    self.channels[number] = Channel(self, number)
                    in_background(on_open, self.channels[number], loads(data))
                channel = self.channels.get(number)
                if channel and kind != OPEN:
                    channel.arrive(kind, data)
        self.close()

    def close(self) -> None:
        if not self.is_down.is_set():
            self.is_down.set()
            self._outbox.put(None)
            for channel in list(self.channels.values()):
                channel.arrive(CLOSE, b"")
            with contextlib.suppress(OSError):
                self._hang_up()

    def _write(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            for frame in iter(self._outbox.get, None):
                self._writer.write(frame)
                self._writer.flush()

    def _keep_alive(self) -> None:
        """Send pings, and close the stream if the other end goes silent."""
        while not self.is_down.wait(PING_SECONDS):
            self.post(0, PING)
            if self.silent_for > _SILENCE_SECONDS:
                self.close()


def splice(channel: Channel, connection: socket.socket) -> None:
    """Join a channel to a TCP connection, until both directions have ended."""

    def send() -> None:
        channel.pump(connection.recv)
        channel.send(END)

    with contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sender = in_background(send)
    try:
        kind, data = channel.receive()
        while kind not in (END, CLOSE):
            connection.sendall(data if kind == DATA else b"")
            kind, data = channel.receive()
        connection.shutdown(socket.SHUT_WR)
        while sender.is_alive() and not channel.is_closed:
            sender.join(0.5)
    except OSError:
        pass
    finally:
        channel.close()
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()


def network() -> str:
    """Return a string that is the same for two processes that share their ports."""
    with contextlib.suppress(OSError):
        return read_bytes("/proc/sys/kernel/random/boot_id").decode().strip() + os.readlink("/proc/self/ns/net")
    return os.uname().nodename


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    """Call a function in a daemon thread, and return the thread."""
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
