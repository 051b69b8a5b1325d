"""These functions decode Protocol Buffers without a schema, since a target has no library for them."""

from typing import Any, Dict, List, Tuple

Message = Dict[int, List[Any]]  # The values of each field, by its number: integers, or else bytes.

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def decode(data: bytes) -> Message:
    """Return a message's fields, or raise ValueError."""
    message: Message = {}
    at = 0
    while at < len(data):
        key, at = varint(data, at)
        value: Any
        if key & 7 == _VARINT:
            value, at = varint(data, at)
        elif key & 7 == _LENGTH_DELIMITED or key & 7 in _FIXED_SIZES:
            size, at = varint(data, at) if key & 7 == _LENGTH_DELIMITED else (_FIXED_SIZES[key & 7], at)
            value, at = data[at : at + size], at + size
        else:
            raise ValueError("a record is damaged")
        message.setdefault(key >> 3, []).append(value)
    if at > len(data):
        raise ValueError("a record is damaged")
    return message


def varint(data: bytes, at: int) -> Tuple[int, int]:
    """Return the signed 64-bit integer at an offset, and the offset after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return (value - (1 << 64) if value >> 63 else value), at + count + 1
    raise ValueError("a record is damaged")


def strings(message: Message, field: int) -> List[bytes]:
    """Return the values of a field that holds bytes, text or messages."""
    return [value for value in message.get(field, ()) if isinstance(value, bytes)]
