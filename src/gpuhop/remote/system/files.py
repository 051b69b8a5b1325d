"""These functions read and write files, above all versioned JSON that keeps text byte for byte under any locale."""

import contextlib
import errno
import json
import math
import os
import time
from typing import Any, Dict, Iterator, List, Type, TypeVar, Union

from .errors import GpuhopError

FORMAT = 1

Json = Dict[str, Any]
Fields = TypeVar("Fields")

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().decode


class NewerFormat(GpuhopError):
    """A file was written by a later release, in a format that this one cannot read."""


def newer_format(where: str, version: object) -> NewerFormat:
    return NewerFormat(f"{where} has format {version}, and this gpuhop reads up to {FORMAT}. Upgrade gpuhop")


def dumps(value: object) -> bytes:
    """Return a value as one line of JSON in UTF-8. A byte that is not UTF-8 becomes the escape of a lone surrogate."""
    text = os.fsencode(_encode(value)).decode("utf-8", "surrogateescape")
    return text.encode("utf-8", "backslashreplace") + b"\n"


def loads(data: bytes) -> Any:
    try:
        return _decode(os.fsdecode(data))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def json_number(value: float) -> Union[float, str]:
    """Return a number for JSON: a whole one as an integer, and NaN or infinity, which JSON lacks, as a string."""
    if not math.isfinite(value):
        return str(value)
    return int(value) if abs(value) < 2**53 and value == int(value) else value


def pack(document: Json) -> bytes:
    """Return a document as JSON, with the format version added."""
    return dumps({"format": FORMAT, **document})


def unpack(data: bytes, where: str) -> Json:
    """Parse what `pack` wrote. Raise GpuhopError, naming `where`, if it is damaged or of a later format."""
    try:
        document: Json = loads(data)
        newer = document["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise GpuhopError(f"{where} is damaged") from None
    if newer:
        raise newer_format(where, document["format"])
    return document


def known_fields(kind: Type[Fields], document: Json) -> Fields:
    """Build a named tuple, ignoring the fields that a later release added."""
    return kind(**{name: document[name] for name in kind._fields if name in document})  # type: ignore[attr-defined]


def read_bytes(path: str) -> bytes:
    tries = 3  # NFS says ESTALE when another host replaces the file as we read it.
    while True:
        try:
            with open(path, "rb", buffering=0) as file:
                return file.read()
        except OSError as error:
            tries -= 1
            if error.errno != errno.ESTALE or not tries:
                raise


def read_chunks(path: str) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        yield from iter(lambda: file.read(1 << 18), b"")


def read_json(path: str) -> Json:
    return unpack(read_bytes(path), path)


def write_at(fd: int, data: bytes, offset: int) -> None:
    """Write all of the data at that offset."""
    written = os.pwrite(fd, data, offset)
    while written < len(data):
        written += os.pwrite(fd, memoryview(data)[written:], offset + written)


def publish(fd: int) -> None:
    """Let other hosts see what has been written to an open file. NFS sends it when any descriptor is closed."""
    os.close(os.dup(fd))


def set_modified(file: str, seconds: float) -> None:
    """Set a file's modification time. Its access time is now, since sites purge scratch folders by that."""
    os.utime(file, (time.time(), seconds))


def list_folder(path: str) -> List[str]:
    """Return the names in a folder, or none if it does not exist."""
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


def write_atomically(path: str, data: bytes, exclusive: bool = False, sync: bool = True, mode: int = 0o666) -> None:
    """Write a file so that readers see all of it or none. With `exclusive`, raise FileExistsError if it is there."""
    folder, name = os.path.split(path)
    tmp = os.path.join(folder, f".{name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(tmp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        if exclusive:
            _link_exclusively(tmp, path)
        else:
            os.replace(tmp, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(tmp)


def _link_exclusively(tmp: str, path: str) -> None:
    try:
        os.link(tmp, path)
    except FileExistsError:
        raise
    except OSError:  # A file system without hard links.
        open(path, "xb").close()
        os.replace(tmp, path)
