"""An `EventFile` yields the scalars of one of TensorBoard's event files."""

import os
import struct
from typing import Iterator, List, Optional, Set

from . import names, protobuf
from .names import Pairs

_HEADER, _CHECKSUM = struct.Struct("<QI"), 4
_LARGEST_EVENT = 1 << 20  # One that is larger holds an image or a graph.
# The numbers of fields: of an Event, of a Summary, of its Value, of a tensor, and of a value's metadata.
_STEP, _SUMMARY = 2, 5
_VALUE = 1
_TAG, _SIMPLE_VALUE, _TENSOR, _METADATA = 1, 2, 8, 9
_TYPE, _SHAPE, _CONTENT = 1, 2, 4
_PLUGIN, _PLUGIN_NAME = 1, 1
# For each type of a tensor: its format for `struct`, and the field that holds it where the content does not.
_TYPES = {1: ("<f", 5), 2: ("<d", 6), 3: ("<i", 7), 9: ("<q", 10)}


class EventFile:
    """An event file is read from where the last call stopped."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0
        self._other_tags: Set[bytes] = set()  # Only a tag's first value may say that it is no scalar.

    def records(self, has_ended: bool) -> Iterator[Pairs]:
        with open(self._path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            while self._offset + _HEADER.size <= size:
                file.seek(self._offset)
                length, _ = _HEADER.unpack(file.read(_HEADER.size))
                end = self._offset + _HEADER.size + length + _CHECKSUM
                if end > size or not length:  # The rest has yet to be written.
                    return
                self._offset = end
                if length <= _LARGEST_EVENT:
                    yield self._scalars(protobuf.decode(file.read(length)))

    def _scalars(self, event: protobuf.Message) -> Pairs:
        summaries = map(protobuf.decode, protobuf.strings(event, _SUMMARY))
        pairs = []
        for value in (protobuf.decode(each) for summary in summaries for each in protobuf.strings(summary, _VALUE)):
            tag = b"".join(protobuf.strings(value, _TAG))
            if _plugin(value) not in (b"", b"scalars"):
                self._other_tags.add(tag)
            number = None if tag in self._other_tags else _number(value)
            if number is not None and 0 < len(tag) <= names.LONGEST and tag != b"hp_metric":  # Lightning's placeholder.
                pairs.append((self._name(tag.decode("utf-8", "replace")), number))
        step = event.get(_STEP, [0])[0]
        return [("step", float(step)), *pairs] if pairs and isinstance(step, int) else pairs

    def _name(self, tag: str) -> str:
        """Return a tag's name. `add_scalars` writes each series under one tag, into a folder such as TAG_SERIES."""
        folder, prefix = os.path.basename(os.path.dirname(self._path)), tag.replace("/", "_") + "_"
        return f"{tag}/{folder[len(prefix) :]}" if folder.startswith(prefix) else tag


def _plugin(value: protobuf.Message) -> bytes:
    metadata = protobuf.decode(b"".join(protobuf.strings(value, _METADATA)))
    plugin = protobuf.decode(b"".join(protobuf.strings(metadata, _PLUGIN)))
    return b"".join(protobuf.strings(plugin, _PLUGIN_NAME))


def _number(value: protobuf.Message) -> Optional[float]:
    """Return the scalar of a summary's value, or None if it holds anything else."""
    if _SIMPLE_VALUE in value:
        return _unpack("<f", protobuf.strings(value, _SIMPLE_VALUE))
    tensor = protobuf.decode(b"".join(protobuf.strings(value, _TENSOR)))
    kind = _TYPES.get(tensor.get(_TYPE, [0])[0])
    if kind is None or any(protobuf.strings(tensor, _SHAPE)):
        return None
    form, field = kind
    if _CONTENT in tensor or form in ("<f", "<d"):
        return _unpack(form, protobuf.strings(tensor, _CONTENT) or protobuf.strings(tensor, field))
    packed = protobuf.strings(tensor, field)
    return float(protobuf.varint(packed[0], 0)[0]) if packed else None


def _unpack(form: str, found: List[bytes]) -> Optional[float]:
    if not found or len(found[0]) != struct.calcsize(form):
        return None
    (number,) = struct.unpack(form, found[0])
    return float(f"{number:.7g}") if form == "<f" else float(number)  # So that 0.1 does not become 0.10000000149.
