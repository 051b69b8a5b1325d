"""These classes match the messages on one connection to the calls that wait for them."""

import tempfile
from collections import deque
from typing import IO, Any

from ..remote.system import wire

_BYTES_IN_MEMORY = 1 << 20


class Reply:
    """A reply is the answer to one call: any number of `wire.Item`, and then a result or a `wire.Failure`."""

    def __init__(self, has_items: bool) -> None:
        self.has_items = has_items
        self.is_abandoned = False
        self.kept: IO[bytes] | None = None  # The rest of its messages, if a later call had to get past them.


class Replies:
    """This reads the replies of one session, which come in the order of the calls."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._awaited: deque[Reply] = deque()

    def expect(self, reply: Reply) -> None:
        self._awaited.append(reply)

    def next_message(self, reply: Reply) -> Any:
        """Return a reply's next message. Those of earlier replies are kept for their own readers."""
        while reply.kept is None and self._awaited[0] is not reply:
            self._keep_first()
        return wire.read(reply.kept) if reply.kept else self._read()

    def make_way(self) -> bool:
        """Read all the items that are on their way, since the server takes no call while it waits to write them.

        Return False if nobody wants them. A new session is then quicker.
        """
        while any(reply.has_items for reply in self._awaited):
            if not self._awaited[0].is_abandoned:
                self._keep_first()
            elif isinstance(self._read(), wire.Item):
                return False
        return True

    def _read(self) -> Any:
        message = wire.read(self._stream)
        if not isinstance(message, wire.Item):
            self._awaited.popleft()
        return message

    def _keep_first(self) -> None:
        """Move the rest of the oldest reply from the connection to a temporary file."""
        reply = self._awaited[0]
        kept = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        while self._awaited and self._awaited[0] is reply:
            wire.write(kept, self._read())
        kept.seek(0)
        reply.kept = kept
