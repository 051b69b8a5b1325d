"""This machine: a call is a call."""

import os
import sys
from collections.abc import Callable

from ..remote.system import login
from ..remote.system.files import write_atomically
from . import Arguments, Conversation, Result, Stream, bundle


class LocalTransport:
    is_local = True

    def __init__(self, root: str, python: str | None) -> None:
        self._python = python
        self._root = login.expand(root)

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(*args, **kwargs)

    def stream(self, function: Conversation[Arguments], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Stream:
        import contextlib
        import socket
        import threading

        from ..remote.host import server

        ours, theirs = socket.socketpair()

        def serve() -> None:
            with contextlib.suppress(OSError), theirs, theirs.makefile("wb") as writer:
                reader = theirs.makefile("rb")
                server.converse(lambda: function(reader, writer, *args, **kwargs), writer)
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
        """Not the link in a virtual environment, which may not last as long as a job."""
        return self._python or os.path.realpath(sys.executable)

    def runner(self) -> str:
        path = f"{self._root}/runners/{bundle.file_name()}"
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, bundle.build())
        return path
