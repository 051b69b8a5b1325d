"""A link joins an `Executor` to its job folder: directly if that is on this machine, and otherwise by a relay."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from ...backends.store import JobStore
from ...remote.host import call_relay
from ...remote.host.call_relay import CallBytes, Cursor, Follower, Message
from ...remote.system import wire
from ...transport import Unreachable


class Link(Protocol):
    """A link carries the bytes of `calls.bin` one way, and news of the calls the other."""

    stored: int | None  # How much of the file the job folder had at first. None if the client writes to it directly.

    def send(self, part: CallBytes) -> None:
        """Send a part, or raise Unreachable."""

    def messages(self) -> Iterator[Message]:
        """Yield messages until the link is closed or lost. Raise GpuhopError for a fault that would recur."""

    def close(self) -> None:
        """End the link, from any thread."""


class LocalLink:
    """This link reads the job folder itself."""

    stored: int | None = None

    def __init__(self, store: JobStore, cursor: Cursor, late_seconds: float) -> None:
        self._follower = Follower(store.path, cursor, late_seconds)

    def send(self, part: CallBytes) -> None:
        self._follower.announce_calls()

    def messages(self) -> Iterator[Message]:
        return self._follower.follow()

    def close(self) -> None:
        self._follower.close()


class RelayLink:
    """This link talks to a relay, over a connection of its own."""

    def __init__(self, store: JobStore, cursor: Cursor, late_seconds: float) -> None:
        self._stream = store.transport.stream(call_relay.relay, store.path, cursor, late_seconds)
        try:
            answer = wire.read(self._stream.reader)
        except (EOFError, OSError, ValueError):
            raise Unreachable(self._stream.close()) from None
        if isinstance(answer, wire.Failure):
            self.close()
            raise answer.as_error()
        self.stored: int | None = answer

    def send(self, part: CallBytes) -> None:
        try:
            wire.write(self._stream.writer, part)
        except (OSError, ValueError) as error:
            raise Unreachable(str(error)) from None

    def messages(self) -> Iterator[Message]:
        with contextlib.suppress(EOFError, OSError, ValueError):
            while not isinstance(message := wire.read(self._stream.reader), wire.Failure):
                yield message
            raise message.as_error()

    def close(self) -> None:
        self._stream.close()
