"""This codec carries values between gpuhop's processes, so that each arrives with the type that it was sent with.

It takes JSON's types, tuples, bytes, and any NamedTuple or Enum that is defined under `remote/`. On a stream, a value
is one line of JSON, followed by the bytes values that it holds. Both ends always run the same code.
"""

import functools
import importlib
import json
import os
from enum import Enum
from typing import IO, Any, Callable, List, NamedTuple, Optional, Set, TypeVar

from .errors import GpuhopError
from .files import Json, dumps

Function = TypeVar("Function", bound=Callable[..., Any])

MARK = b"@gpuhop "  # Begins each message on a pipe that other programs also write to.

# This package is `gpuhop.remote` on the client, and `gpuhop` inside runner.pyz.
_ROOT = __name__[: -len("system.wire")]
_SCALARS = {str, int, float, bool, type(None), bytes}
_endpoints: Set[Callable[..., Any]] = set()


class Call(NamedTuple):
    """A call asks the server to run an endpoint."""

    function: str  # As `endpoint_name` gives it.
    args: Any
    kwargs: Json
    is_stream: bool = False  # Whether the function takes over the connection.


class Item(NamedTuple):
    """An item is one of the values that an endpoint yields. They come before its result."""

    value: Any


class Failure(NamedTuple):
    """A failure stands for an exception that was raised at the other end."""

    message: str
    error_class: Optional[str] = None  # A subclass of GpuhopError, which takes just a message.

    def as_error(self) -> GpuhopError:
        found = _find(self.error_class) if self.error_class else GpuhopError
        error: GpuhopError = found(self.message) if issubclass(found, GpuhopError) else GpuhopError(self.message)
        return error


def endpoint(function: Function) -> Function:
    """Mark a function as one that the client may call through a transport."""
    _endpoints.add(function)
    return function


def endpoint_name(function: Callable[..., Any]) -> str:
    """Return the name by which the server finds an endpoint."""
    if function not in _endpoints:
        raise TypeError(f"{function.__name__} is not marked with @wire.endpoint")
    return name_of(function)


def find_endpoint(name: str) -> Callable[..., Any]:
    """Return the endpoint of that name. Raise TypeError for a function that is not one."""
    function: Callable[..., Any] = _find(name)
    endpoint_name(function)
    return function


def name_of(definition: Any) -> str:
    """Return the name of a class or a function of `remote/` that is the same at both ends."""
    if not definition.__module__.startswith(_ROOT):
        raise TypeError(f"{definition.__name__} is not defined under remote/, so it cannot cross a process boundary")
    return f"{definition.__module__[len(_ROOT) :]}:{definition.__name__}"


def encode(value: Any) -> Any:
    """Return the value with each tuple, record and enum replaced by a tagged dict. Bytes stay as they are."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is list:
        return _encode_items(value)
    if kind is tuple:
        return {"\0tuple": _encode_items(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, Enum):
        return {"\0type": name_of(kind), "fields": [value.value]}
    if isinstance(value, tuple):
        return {"\0type": name_of(kind), "fields": _encode_items(value)}
    raise TypeError(f"a {kind.__name__} cannot cross a process boundary")


def decode(document: Json) -> Any:
    """Undo `encode` for one dict. This is an `object_hook` for `json.loads`."""
    if "\0tuple" in document:
        return tuple(document["\0tuple"])
    if "\0type" in document:
        kind = _find(document["\0type"])
        if not (isinstance(kind, type) and issubclass(kind, (tuple, Enum))):
            raise ValueError("the message names a type that is not a record")
        return kind(*document["fields"])
    return document


def to_line(value: object) -> bytes:
    """Return a value that holds no bytes as one line, which begins with `MARK`."""
    return MARK + dumps(encode(value))


def from_line(line: bytes) -> Any:
    """Return the value of such a line, from what follows the mark."""
    return json.loads(os.fsdecode(line), object_hook=decode)


def write(stream: IO[bytes], value: object) -> None:
    """Write one value to a stream, and flush it."""
    blobs: List[bytes] = []

    def set_aside(blob: bytes) -> Json:
        blobs.append(blob)
        return {"\0bytes": len(blob)}

    stream.write(os.fsencode(json.dumps(encode(value), ensure_ascii=False, default=set_aside)) + b"\n")
    stream.writelines(blobs)
    stream.flush()


def read(stream: IO[bytes]) -> Any:
    """Return the next value. Raise EOFError unless the whole of it arrives."""

    def decode_with_bytes(document: Json) -> Any:
        if "\0bytes" not in document:
            return decode(document)
        blob = stream.read(document["\0bytes"])
        if len(blob) < document["\0bytes"]:
            raise EOFError
        return blob

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(os.fsdecode(line), object_hook=decode_with_bytes)


def _encode_items(items: Any) -> Any:
    if _SCALARS.issuperset(map(type, items)):  # Most are like this, and listings have many thousands of them.
        return items
    return [encode(item) for item in items]


@functools.lru_cache(maxsize=None)
def _find(name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(_ROOT + module), attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"the message names {name}, which does not exist: {error}") from None
