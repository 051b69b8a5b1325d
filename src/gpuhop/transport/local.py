"""This transport serves targets on this machine."""

import io
import os
import sys
from collections.abc import Callable, Iterator

from ..remote.system import login, wire
from ..remote.system.errors import GpuhopError, explain
from ..remote.system.files import write_atomically
from . import Arguments, Conversation, Result, Stream, bundle

# The tests set this, so that a call which could not cross a connection fails on this machine too.
_CHECKS_WIRE = "GPUHOP_CHECK_WIRE" in os.environ


class LocalTransport:
    """A `LocalTransport` calls endpoints directly, in this process."""

    is_local = True

    def __init__(self, root: str, python: str | None) -> None:
        self._python = python
        self._root = login.expand(root)

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            if _CHECKS_WIRE:
                call = _through_wire(wire.Call(wire.endpoint_name(function), args, kwargs))
                return _through_wire(function(*call.args, **call.kwargs))
            return function(*args, **kwargs)
        except OSError as error:
            raise GpuhopError(explain(error)) from error

    def begin(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Callable[[], Result]:
        result = self.call(function, *args, **kwargs)
        return lambda: result

    def iterate(
        self, function: Callable[Arguments, Iterator[Result]], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Iterator[Result]:
        try:
            if _CHECKS_WIRE:
                call = _through_wire(wire.Call(wire.endpoint_name(function), args, kwargs))
                yield from map(_through_wire, function(*call.args, **call.kwargs))
            else:
                yield from function(*args, **kwargs)
        except OSError as error:
            raise GpuhopError(explain(error)) from error

    def stream(self, function: Conversation[Arguments], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Stream:
        import contextlib
        import socket
        import threading

        from ..remote.host import server

        ours, theirs = socket.socketpair()

        def serve() -> None:
            with contextlib.suppress(OSError), theirs, theirs.makefile("wb") as writer:
                reader = theirs.makefile("rb")
                server.run_stream(lambda: function(reader, writer, *args, **kwargs), writer)
                theirs.shutdown(socket.SHUT_RDWR)

        def close() -> str:
            with contextlib.suppress(OSError):
                ours.shutdown(socket.SHUT_RDWR)
            return ""

        threading.Thread(target=serve, daemon=True).start()
        return Stream(ours.makefile("rb"), ours.makefile("wb"), close)

    def warm_up(self) -> None:
        pass

    def forbid_prompts(self) -> None:
        pass

    def root(self) -> str:
        return self._root

    def python(self) -> str:
        """Return the configured Python, or else this one's real path: a virtual environment may not outlast a job."""
        return self._python or os.path.realpath(sys.executable)

    def runner(self) -> tuple[str, Callable[[], None]]:
        path = f"{self._root}/runners/{bundle.file_name()}"
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, bundle.build())
        return path, lambda: None


def _through_wire(value: Result) -> Result:
    """Return the value after encoding and decoding it, as a remote call would."""
    pipe = io.BytesIO()
    wire.write(pipe, value)
    pipe.seek(0)
    arrived: Result = wire.read(pipe)
    return arrived
