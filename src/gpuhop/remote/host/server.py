"""The server runs one client's calls, over standard input and output, for as long as its connection lasts."""

import contextlib
import functools
import os
import sys
from types import GeneratorType
from typing import IO, Callable, NamedTuple, TypeVar, Union

from ..pod import heartbeat
from ..system import files, login, wire
from ..system.errors import GpuhopError, explain, explain_any

Value = TypeVar("Value")


class Greeting(NamedTuple):
    """The greeting is the server's first message."""

    root: Union[str, wire.Failure]  # The target's root as an absolute path.
    python: str
    bundle: str  # The runner.pyz that the server was loaded from.


def serve(bundle: str, root: str) -> None:
    """Answer calls until the client hangs up, or until a call takes over the connection."""
    login.is_remote = True
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError):
        wire.write(replies, Greeting(_result_of(lambda: login.expand(root)), sys.executable, bundle))
        call = wire.read(requests)
        while not call.is_stream:
            wire.write(replies, _result_of(functools.partial(_answer, call, replies)))
            call = wire.read(requests)
        run_stream(functools.partial(_run, call, requests, replies), replies)
    os._exit(0)


def run_stream(function: Callable[[], object], writer: IO[bytes]) -> None:
    """Run a function that has the connection to itself. If it raises, end its output with a `wire.Failure`."""
    result = _result_of(function)
    if isinstance(result, wire.Failure):
        wire.write(writer, result)
    writer.flush()


@wire.endpoint
def install_runner(bundle: str, path: str) -> None:
    """Copy the bundle to that path, unless it is there."""
    if not os.path.exists(path) or os.path.getsize(path) != os.path.getsize(bundle):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        files.write_atomically(path, files.read_bytes(bundle))


def _answer(call: wire.Call, replies: IO[bytes]) -> object:
    """Run a call and return its result. If the endpoint is a generator, write each of its values at once."""
    result = _run(call)
    if not isinstance(result, GeneratorType):
        return result
    for value in result:
        heartbeat.renew()
        wire.write(replies, wire.Item(value))
    return None


def _run(call: wire.Call, *streams: IO[bytes]) -> object:
    heartbeat.renew()
    return wire.find_endpoint(call.function)(*streams, *call.args, **call.kwargs)


def _result_of(function: Callable[[], Value]) -> Union[Value, wire.Failure]:
    """Return what the function returns, or a `wire.Failure` for what it raises."""
    try:
        return function()
    except OSError as error:
        return wire.Failure(f"on {os.uname().nodename}, {explain(error)}")
    except GpuhopError as error:
        return wire.Failure(str(error), wire.name_of(type(error)))
    except Exception as error:
        return wire.Failure(explain_any(error))
