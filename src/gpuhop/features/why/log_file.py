"""This module reads a log file as people keep it."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import IO

_BLOCK_BYTES = 1 << 20


def blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a file's content as UTF-8, even if it is gzipped or UTF-16. A truncated gzip is read as far as it goes."""
    reader = file if isinstance(file, io.BufferedReader) else io.BufferedReader(file)  # type: ignore[type-var]
    stream = gzip.GzipFile(fileobj=reader) if reader.peek(2)[:2] == b"\x1f\x8b" else reader
    decoder, is_first = None, True
    while True:
        try:
            block = stream.read1(_BLOCK_BYTES)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            return
        if not block:
            return
        if is_first and json.detect_encoding(block) == "utf-16":
            decoder = codecs.getincrementaldecoder("utf-16")("replace")
        is_first = False
        yield decoder.decode(block).encode() if decoder else block
