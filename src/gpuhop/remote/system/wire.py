"""A value on a pipe: a line of JSON, then the bytes values that it holds."""

import json
import os
from typing import IO, Any, List

from .files import Json


def write(stream: IO[bytes], value: object) -> None:
    blobs: List[bytes] = []

    def set_aside(blob: bytes) -> Json:
        blobs.append(blob)
        return {"\0bytes": len(blob)}

    stream.write(os.fsencode(json.dumps(value, ensure_ascii=False, default=set_aside)) + b"\n")
    stream.writelines(blobs)
    stream.flush()


def read(stream: IO[bytes]) -> Any:
    """Raises EOFError unless the whole of it arrives."""

    def take_blob(value: Json) -> Any:
        if "\0bytes" not in value:
            return value
        blob = stream.read(value["\0bytes"])
        if len(blob) < value["\0bytes"]:
            raise EOFError
        return blob

    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(os.fsdecode(line), object_hook=take_blob)
