"""Serve one client's calls over standard input and output, for as long as its `ssh` lasts."""

import contextlib
import functools
import importlib
import os
import sys
from typing import IO, Any, Callable

from ..system import login, wire
from ..system.errors import explain, explain_any
from ..system.files import Json

bundle = ""  # The runner.pyz that this was loaded from.
before_each_call: Callable[[], None] = lambda: None  # noqa: E731


def serve(loaded_from: str, root: str) -> None:
    global bundle
    bundle = loaded_from
    login.is_remote = True
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError):
        wire.write(replies, dict(_answer(lambda: login.expand(root)), python=sys.executable))
        request = wire.read(requests)
        while not request.get("is_stream"):
            wire.write(replies, _answer(functools.partial(_call, request)))
            request = wire.read(requests)
        converse(functools.partial(_call, request, requests, replies), replies)
    os._exit(0)


def converse(work: Callable[[], object], writer: IO[bytes]) -> None:
    """Run a function that has the stream to itself."""
    outcome = _answer(work)
    if "error" in outcome:
        wire.write(writer, outcome)
    writer.flush()


def _call(request: Json, *streams: IO[bytes]) -> object:
    before_each_call()
    function: Any = getattr(importlib.import_module(".." + request["module"], __package__), request["function"])
    return function(*streams, *request["args"], **request["kwargs"])


def _answer(work: Callable[[], object]) -> Json:
    try:
        return {"result": work()}
    except OSError as error:
        return {"error": f"on {os.uname().nodename}, {explain(error)}"}
    except Exception as error:
        return {"error": explain_any(error)}


def install_runner(root: str) -> str:
    from ..system import files

    path = f"{root}/runners/{os.path.basename(bundle)}"
    if not os.path.exists(path) or os.path.getsize(path) != os.path.getsize(bundle):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        files.write_atomically(path, files.read_bytes(bundle))
    return path
