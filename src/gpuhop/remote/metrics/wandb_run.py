"""A `RunFile` yields the history and the summary of an offline W&B run, from its `run-ID.wandb`.

That file is a LevelDB log of Protocol Buffers, and an offline run writes its summary nowhere else.
"""

import struct
import zlib
from typing import Iterator

from . import dicts, protobuf
from .appended import AppendedFile
from .names import Pairs

_MAGIC, _FILE_HEADER_BYTES = b":W&B", 7
_BLOCK_BYTES = 32768
_HEADER = struct.Struct("<IHB")  # A fragment's checksum, length and kind.
_WHOLE, _FIRST, _LAST = 1, 2, 4
# The numbers of fields: of a Record, of its history or its summary, and of an item of those.
_HISTORY, _SUMMARY = 2, 3
_ITEM = 1
_KEY, _NESTED_KEY, _IS_FROM_HISTORY, _JSON = 1, 2, 3, 16


class RunFile:
    """A run's file is read from where the last call stopped."""

    def __init__(self, path: str) -> None:
        self._file = AppendedFile(path)
        self._data = b""
        self._offset = 0  # That of `_data` in the file.
        self._record = b""
        self._last_history: Pairs = []

    def records(self, has_ended: bool) -> Iterator[Pairs]:
        while True:
            self._data += self._file.read(_BLOCK_BYTES)
            for record in map(protobuf.decode, self._whole_records()):
                for history in protobuf.strings(record, _HISTORY):
                    self._last_history = _pairs(history)
                    yield self._last_history
                for summary in protobuf.strings(record, _SUMMARY):  # What it repeats is no new report.
                    yield [pair for pair in _pairs(summary) if pair not in self._last_history]
            if self._file.is_at_end:
                return

    def _whole_records(self) -> Iterator[bytes]:
        if self._offset == 0 and len(self._data) >= _FILE_HEADER_BYTES:
            if not self._data.startswith(_MAGIC):
                raise ValueError("it is not a W&B run")
            self._consume(_FILE_HEADER_BYTES)
        while self._offset and len(self._data) >= _HEADER.size:
            room = _BLOCK_BYTES - self._offset % _BLOCK_BYTES
            checksum, length, kind = _HEADER.unpack_from(self._data)
            is_padding = room < _HEADER.size or not kind
            size = room if is_padding else _HEADER.size + length
            if len(self._data) < size:
                return
            fragment = self._consume(size)[_HEADER.size :]
            if is_padding:
                continue
            if zlib.crc32(bytes([kind]) + fragment) != checksum:
                raise ValueError("a record is damaged")
            self._record = fragment if kind in (_WHOLE, _FIRST) else self._record + fragment
            if kind in (_WHOLE, _LAST):
                yield self._record

    def _consume(self, size: int) -> bytes:
        taken, self._data = self._data[:size], self._data[size:]
        self._offset += size
        return taken


def _pairs(data: bytes) -> Pairs:
    """Return the metrics of a row of the history, or those that an update of the summary sets by itself."""
    pairs: Pairs = []
    for item in map(protobuf.decode, protobuf.strings(protobuf.decode(data), _ITEM)):
        name = b"/".join(protobuf.strings(item, _KEY) or protobuf.strings(item, _NESTED_KEY)).decode("utf-8", "replace")
        text = b"".join(protobuf.strings(item, _JSON)).decode("utf-8", "replace")
        if name == "_step":
            pairs.insert(0, ("step", float(text)))
        elif text and not name.startswith("_") and _IS_FROM_HISTORY not in item and '"_type"' not in text:
            pairs += dicts.flatten(dicts.decode(text)[0], name=name)
    return pairs
