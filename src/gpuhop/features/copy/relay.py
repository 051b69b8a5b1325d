"""This module passes a copy's messages from one machine to another, holding one at a time.

The messages are in `remote/transfer/protocol.py`.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from ...remote.system import wire
from ...remote.system.errors import GpuhopError
from ...remote.transfer import protocol
from ...transport import Stream, Unreachable


class CopyStream:
    """This is the message stream to one end of a copy. Its errors name the target that it leads to."""

    def __init__(self, place: str, stream: Stream) -> None:
        self._place = place
        self._stream = stream

    def read(self) -> Any:
        try:
            message = wire.read(self._stream.reader)
        except (EOFError, OSError, ValueError):
            raise self._connection_lost() from None
        if isinstance(message, wire.Failure):
            raise GpuhopError(f"{self._place}: {message.message}" if self._place else message.message)
        return message

    def write(self, message: object) -> None:
        try:
            wire.write(self._stream.writer, message)
        except OSError:
            self.read()  # The other end may have sent the reason why it stopped reading.
            raise self._connection_lost() from None

    def close(self) -> None:
        self._stream.close()
        for half in (self._stream.writer, self._stream.reader):
            with contextlib.suppress(OSError):
                half.close()

    def release(self) -> None:
        """Tell the other end that it may exit, after its last message."""
        with contextlib.suppress(OSError):
            wire.write(self._stream.writer, protocol.Ready())

    def _connection_lost(self) -> Unreachable:
        """Close the stream, and return the error that says that the connection ended."""
        error_output = self._stream.close()
        detail = f": {error_output}" if error_output else ""
        return Unreachable(f"the connection to {self._place or 'this machine'} ended{detail}")


def relay(sender: CopyStream, receiver: CopyStream, observe: Callable[[object], None]) -> None:
    """Pass messages between the two ends until the copy is done. `observe` sees those of both."""
    sender.write(protocol.Ready())
    while True:
        message = sender.read()
        if isinstance(message, protocol.Listing | protocol.Contents | protocol.End):
            receiver.write(message)
        observe(message)
        if isinstance(message, protocol.Listing):
            wanted = receiver.read()
            observe(wanted)
            sender.write(wanted)
        elif isinstance(message, protocol.End):
            sender.release()
            observe(receiver.read())
            receiver.release()
            return
