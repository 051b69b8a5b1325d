"""These functions connect this command's standard streams to a program in a job."""

import contextlib
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator

from ..features.attach.connection import AttachConnection
from ..remote.attach import mux
from ..remote.system import files
from ..remote.system.errors import GpuhopError
from ..remote.system.files import Json
from ..ui import output


def is_present() -> bool:
    """Tell whether both stdin and stdout are a terminal."""
    return os.isatty(0) and os.isatty(1)


def run_program(connection: AttachConnection, request: Json, on_terminal: bool) -> int | None:
    """Run a program in the job on our standard streams. Return its exit code, or None if the connection ends first."""
    if on_terminal:
        request = {**request, "size": _size(), "term": os.environ.get("TERM", "")}
    channel, code = connection.open(request), None
    with _raw_mode(channel) if on_terminal else contextlib.nullcontext():
        input_thread = mux.in_background(_send_input, channel)
        try:
            for kind, data in iter(channel.receive, (mux.CLOSE, b"")):
                message = files.loads(data) if kind == mux.MESSAGE else {}
                if "error" in message:
                    raise GpuhopError(message["error"])
                if message.get("is_again"):
                    output.say("back in the terminal that was cut off\r")
                code = message.get("exit", code)
                if kind == mux.DATA:
                    output.write(data)
                elif kind == mux.ERRORS:
                    output.write_error(data)
        finally:
            channel.close()
            input_thread.join(1)
    if on_terminal and code is None:
        output.write(_RESET_SCREEN)
    return code


# Undoes what a full-screen program that was cut off had turned on: colours, no cursor, the mouse, bracketed paste.
_RESET_SCREEN = b"\x1b[0m\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1006l\x1b[?2004l\n"


def _send_input(channel: mux.Channel) -> None:
    """Send stdin to the channel. Stop when that closes, so as to take no key that is meant for the next program."""

    def read(most: int) -> bytes:
        while not channel.is_closed:
            if select.select([0], [], [], 0.05)[0]:
                return os.read(0, most)
        return b""

    channel.pump(read)
    channel.send(mux.END)


@contextlib.contextmanager
def _raw_mode(channel: mux.Channel) -> Iterator[None]:
    """Put the terminal in raw mode and report its resizes to the job. Restore it afterwards, also on SIGTERM."""

    def resized(number: int, frame: object) -> None:
        mux.in_background(lambda: channel.send_message({"size": _size()}))

    saved = termios.tcgetattr(0)
    former = {signal.SIGWINCH: signal.signal(signal.SIGWINCH, resized)}
    former[signal.SIGTERM] = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


def _size() -> list[int]:
    size = os.get_terminal_size(1)
    return [size.lines, size.columns]
