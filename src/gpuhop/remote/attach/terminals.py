"""An attached client's program runs on pipes, or on a terminal that outlasts the connection."""

import contextlib
import fcntl
import functools
import os
import select
import signal
import struct
import subprocess
import termios
import threading
from typing import List, Optional

from ..system import processes
from ..system.files import Json, loads
from .context import ExecContext
from .mux import CHUNK_BYTES, CLOSE, DATA, END, ERRORS, MESSAGE, PING_SECONDS, Channel, in_background

_REPLAYED_BYTES = 32 << 10


def run_piped(context: ExecContext, argv: List[str], channel: Channel) -> int:
    """Run a program with its streams on the channel, and return its exit code. It gets HUP if the client goes first."""
    pipe = subprocess.PIPE
    process = context.start(argv, {}, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
    assert process.stdout and process.stderr

    def copy_input() -> None:
        assert process.stdin
        for kind, data in iter(channel.receive, (CLOSE, b"")):
            with contextlib.suppress(OSError, ValueError):
                if kind == END:
                    process.stdin.close()
                while kind == DATA and data:
                    data = data[process.stdin.write(data) :]
        process.stdin.close()

    in_background(copy_input)
    pumps = [
        in_background(channel.pump, functools.partial(os.read, stream.fileno()), kind)
        for stream, kind in ((process.stdout, DATA), (process.stderr, ERRORS))
    ]
    for pump in [*pumps, in_background(process.wait)]:
        while pump.is_alive() and not channel.is_closed:
            pump.join(0.2)
    if channel.is_closed:
        processes.signal_all([-process.pid], signal.SIGHUP)
    return _shell_exit_code(process.wait())


class Terminal:
    """A terminal runs one program on a pseudo-terminal, and keeps its last output for a client that reattaches."""

    def __init__(self, context: ExecContext, argv: List[str], request: Json) -> None:
        self._master, slave = os.openpty()
        self._resize(request["size"])
        try:
            more = {"TERM": context.known_terminal(request["term"])}
            self._process = context.start(argv, more, _take_terminal, stdin=slave, stdout=slave, stderr=slave)
        except OSError:
            os.close(self._master)
            raise
        finally:
            os.close(slave)
        self._lock = threading.Lock()
        self.screen = b""
        self.channel: Optional[Channel] = None
        self.has_printed = False

    @property
    def is_abandoned(self) -> bool:
        """Tell whether its client has disconnected, or has gone silent, as a closed laptop does."""
        channel = self.channel
        return channel is not None and (channel.is_closed or channel.multiplexer.silent_for > 2.5 * PING_SECONDS)

    def attach(self, channel: Channel, size: List[int]) -> None:
        """Connect a channel to the terminal. One that replaces another is sent the last output again."""
        with self._lock:
            former, self.channel = self.channel, channel
            if former:
                former.close()
                channel.send_message({"is_again": True})
                channel.send(DATA, self.screen)
        self._resize(size)
        if former:  # So that a full-screen program draws itself anew.
            with contextlib.suppress(OSError):
                os.killpg(os.tcgetpgrp(self._master) or self._process.pid, signal.SIGWINCH)
        in_background(self._copy_input, channel)

    def run(self) -> int:
        """Copy the program's output until it ends, and return its exit code.

        With no client, its output is still read, so that the program goes on.
        """
        last_reads = 64  # What it left in the background may never stop printing.
        while last_reads:
            has_ended = self._process.poll() is not None
            if has_ended:
                last_reads -= 1
            if select.select([self._master], [], [], 0 if has_ended else 0.1)[0]:
                if not self._copy_output():
                    break
            elif has_ended:
                break
        code = _shell_exit_code(self._process.wait())
        master, self._master = self._master, -1
        os.close(master)
        return code

    def _copy_output(self) -> bool:
        """Copy one chunk of output to the client, and tell whether there was one."""
        try:
            data = os.read(self._master, CHUNK_BYTES)
        except OSError:
            return False
        self.has_printed = True
        with self._lock:
            self.screen = (self.screen + data)[-_REPLAYED_BYTES:]
            channel = self.channel
        if channel:
            channel.send(DATA, data)
        return bool(data)

    def _copy_input(self, channel: Channel) -> None:
        """Pass a client's input and changes of size to the terminal, until its channel closes."""
        for kind, data in iter(channel.receive, (CLOSE, b"")):
            with contextlib.suppress(OSError):
                if kind == MESSAGE:
                    self._resize(loads(data)["size"])
                while kind == DATA and data:
                    data = data[os.write(self._master, data) :]

    def _resize(self, size: List[int]) -> None:
        with contextlib.suppress(OSError, ValueError):
            fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))


def _take_terminal() -> None:
    """Make standard input the controlling terminal. This runs in the child."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _shell_exit_code(code: int) -> int:
    """Convert a return code to a shell's exit code, in which a signal is 128 plus its number."""
    return 128 - code if code < 0 else code
