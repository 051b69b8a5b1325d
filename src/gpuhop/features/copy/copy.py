"""This module copies a file or a folder between any two places, and resumes after a lost connection."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable

from ...config.paths import home
from ...model.log import log
from ...remote.system import files
from ...remote.system.backoff import Backoff
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...remote.transfer import protocol, receive, send
from ...transport import LoginFailed, Transport, Unreachable
from .endpoints import End
from .relay import CopyStream, relay

_RETRIES = 5  # The most in a row that make no progress.


@dataclasses.dataclass
class Tally:
    """A `Tally` is the result of a copy, as `cp --json` prints it."""

    source: str = ""
    destination: str = ""  # The path of the copy itself.
    copied: int = 0  # Files and links.
    skipped: int = 0
    sent: int = 0  # Bytes.
    missed: list[Json] = dataclasses.field(default_factory=list)


class Copy:
    """A `Copy` runs a sender at one end and a receiver at the other, and relays their messages."""

    def __init__(
        self,
        source: End,
        destination: End,
        compares: bool,
        confirm: Callable[[End], None],
        show: Callable[[int, int], None] | None,
    ) -> None:
        """Prepare a copy. `confirm` is called before anything is rented, and `show` with the bytes done and total."""
        self._source = source
        self._destination = destination
        self._compares = compares
        self._confirm = confirm
        self._show = show
        self._tally = Tally()
        self._total = self._furthest = 0  # Bytes.
        self._connections = contextlib.ExitStack()
        self._transports: dict[str, Transport] = {}

    def run(self) -> Tally:
        """Copy, and retry after a lost connection for as long as that makes progress."""
        with self._connections:
            backoff, retries = Backoff(0.5, 30.0, factor=3.2), 0
            while True:
                furthest = self._furthest
                try:
                    self._attempt()
                    return self._tally
                except Unreachable as error:
                    if not self._tally.destination:  # It never began.
                        raise
                    if self._furthest > furthest:
                        backoff.reset()
                        retries = 0
                    if isinstance(error, LoginFailed) or retries == _RETRIES:
                        raise GpuhopError(f"{error}\nThe same command goes on where this one stopped") from None
                    log.info(f"{error}; trying again")
                    retries += 1
                    backoff.sleep()

    def _attempt(self) -> None:
        """Make one attempt: start both ends, decide where the source goes, and relay until it is done."""
        source, destination, tally = self._source, self._destination, self._tally
        with contextlib.ExitStack() as streams:
            # The source first, so that nothing is rented or made for one that is missing.
            stream = self._connect(source).stream(send.send, source.path, source.expands, self._show is not None)
            sender = streams.enter_context(contextlib.closing(CopyStream(source.place, stream)))
            at_source = sender.read()
            stream = self._connect(destination).stream(
                receive.receive, destination.path, destination.expands, at_source, self._compares
            )
            receiver = streams.enter_context(contextlib.closing(CopyStream(destination.place, stream)))
            at_destination = receiver.read()
            merges = at_source.is_folder and source.last_component in (".", "..")
            name = "" if merges else self._name_within(at_source, at_destination)
            receiver.write(protocol.Arrival(name, merges, marks=at_source.is_folder and not (name or merges)))
            receiver.read()
            tally.source, tally.missed = source.show(at_source.path), []
            tally.destination = destination.show(
                os.path.join(at_destination.path, name) if name else at_destination.path
            )
            relay(sender, receiver, self._observe)

    def _connect(self, end: End) -> Transport:
        """Return the transport to one end, and connect the first time.

        If both ends are on one target, one pod serves both, since its volume may be one that only one node can mount.
        """
        if end.place not in self._transports:
            if end.place == self._destination.place:
                end = self._destination
            self._confirm(end)
            self._transports[end.place] = self._connections.enter_context(end.access.connect())
        return self._transports[end.place]

    def _name_within(self, at_source: protocol.Source, at_destination: protocol.Destination) -> str:
        """Return the source's name if it goes into the destination, and "" if it becomes the destination.

        That is cp's rule, except that a folder which an earlier run of the same command made is itself the copy.
        """
        name: str = os.path.basename(at_source.path)
        if name in (".", ".."):
            raise GpuhopError(f"{self._source.place} calls the source {name}, which would land outside the destination")
        if self._destination.last_component in ("", ".", ".."):
            return name
        if not at_source.is_folder:
            return name if at_destination.is_folder else ""
        if os.path.basename(at_destination.path) == name:
            return ""
        ends = {"source": self._source.show(at_source.path), "destination": self._destination.show(at_destination.path)}
        marker_path = f"{home()}/copies/{hashlib.sha256(files.pack(ends)).hexdigest()[:32]}"
        if at_destination.is_folder and (at_destination.is_marked is False or not os.path.exists(marker_path)):
            return name
        os.makedirs(os.path.dirname(marker_path), exist_ok=True)
        files.write_atomically(marker_path, files.pack(ends))
        return ""

    def _observe(self, message: object) -> None:
        """Update the tally and the progress from one relayed message."""
        tally = self._tally
        if isinstance(message, protocol.Missed | protocol.Wanted | protocol.Copied):
            tally.missed += [{"path": tally.source + name, "reason": why} for name, why in message.missed]
        if isinstance(message, protocol.Total):
            self._total = message.size
        elif isinstance(message, protocol.Contents):
            tally.sent += len(message.data)
            self._furthest = max(self._furthest, message.done)
            if self._show:
                self._show(message.done, max(self._total, message.done))
        elif isinstance(message, protocol.Copied):
            tally.copied, tally.skipped = message.copied, message.skipped
