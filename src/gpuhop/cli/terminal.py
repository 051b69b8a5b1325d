"""Join this command's standard streams to a program in a job."""

import contextlib
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator

from ..client.entrance import Entrance
from ..formats import channels, files
from ..formats.errors import GpuhopError
from ..formats.files import Json
from . import output


def is_present() -> bool:
    return os.isatty(0) and os.isatty(1)


def attend(entrance: Entrance, request: Json, on_terminal: bool) -> int | None:
    """Returns the program's exit code, or None if the connection ended first."""
    if on_terminal:
        request = {**request, "size": _size(), "term": os.environ.get("TERM", "")}
    channel, code = entrance.open(request), None
    with _raw(channel) if on_terminal else contextlib.nullcontext():
        typist = channels.in_background(_send_input, channel)
        try:
            for kind, data in iter(channel.receive, (channels.CLOSE, b"")):
                message = files.loads(data) if kind == channels.MESSAGE else {}
                if "error" in message:
                    raise GpuhopError(message["error"])
                if message.get("is_again"):
                    output.say("back in the terminal that was cut off\r")
                code = message.get("exit", code)
                if kind in (channels.DATA, channels.ERRORS):
                    (output.write if kind == channels.DATA else output.write_error)(data)
        finally:
            channel.close()
            typist.join(1)
    if on_terminal and code is None:
        output.write(_PLAIN_SCREEN)
    return code


# Undoes what a full-screen program that was cut off had turned on: colours, no cursor, the mouse, bracketed paste.
_PLAIN_SCREEN = b"\x1b[0m\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1006l\x1b[?2004l\n"


def _send_input(channel: channels.Channel) -> None:
    """It stops with the channel, so that it takes no key that is meant for what comes after."""

    def read(most: int) -> bytes:
        while not channel.is_closed:
            if select.select([0], [], [], 0.05)[0]:
                return os.read(0, most)
        return b""

    channel.pour(read)
    channel.send(channels.END)


@contextlib.contextmanager
def _raw(channel: channels.Channel) -> Iterator[None]:
    def resized(number: int, frame: object) -> None:
        channels.in_background(lambda: channel.tell({"size": _size()}))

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
