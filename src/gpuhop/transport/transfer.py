"""Pass a copy's messages from one machine to another, holding one at a time. `host/copying.py` has the messages."""

import contextlib
from collections.abc import Callable
from typing import Any

from ..remote.system import wire
from ..remote.system.errors import GpuhopError
from ..remote.system.files import Json
from . import Stream, Unreachable


class Line:
    """A stream whose faults name the place that it leads to."""

    def __init__(self, place: str, stream: Stream) -> None:
        self._place = place
        self._stream = stream

    def read(self) -> Json:
        try:
            message: Json = wire.read(self._stream.reader)
        except (EOFError, OSError, ValueError):
            raise self._cut() from None
        if "error" in message:
            raise GpuhopError(f"{self._place}: {message['error']}" if self._place else message["error"])
        return message

    def write(self, message: Json) -> None:
        try:
            wire.write(self._stream.writer, message)
        except OSError:
            self.read()  # It may have said why it stopped listening.
            raise self._cut() from None

    def close(self) -> None:
        self._stream.close()
        for half in (self._stream.writer, self._stream.reader):
            with contextlib.suppress(OSError):
                half.close()

    def part(self) -> None:
        """Let the other end go, after its last message."""
        with contextlib.suppress(OSError):
            wire.write(self._stream.writer, {})

    def _cut(self) -> Unreachable:
        said = self._stream.close()
        return Unreachable(f"the connection to {self._place or 'this machine'} ended{': ' * bool(said)}{said}")


def relay(sender: Line, receiver: Line, watch: Callable[[dict[str, Any]], None]) -> None:
    """`watch` sees the messages of both."""
    sender.write({})
    while True:
        message = sender.read()
        if message.keys() & {"offer", "pieces", "end"}:
            receiver.write(message)
        watch(message)
        if "offer" in message:
            watch(answer := receiver.read())
            sender.write({"wants": answer["wants"]})
        elif "end" in message:
            sender.part()
            watch(receiver.read())
            receiver.part()
            return
