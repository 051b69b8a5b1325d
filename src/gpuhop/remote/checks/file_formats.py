"""These checks read a data file's header and tail to see if it is whole. They unpickle nothing and trust no length."""

import json
import os
import re
import struct
from typing import Any, Callable, Dict, NamedTuple, Optional, Tuple

HEAD_BYTES = 1024

_TOKEN_WIDTHS = {struct.pack("<2i", 20240520, 1): 2, struct.pack("<2i", 20240801, 7): 4}
_LONGEST_HEADER = 32 << 20
_LONGEST_ROW = 1 << 20
_TAR_MEMBERS = 4
_NPY_FIELDS = re.compile(r"""['"]descr['"]: *(.*?), *['"]fortran_order.*['"]shape['"]: *\(([\d, L]*)\)""", re.S)
_DTYPE = re.compile(r"[<>|=]?([a-zA-Z])(\d{1,9})(\[\w+\])?")


class Fault(NamedTuple):
    """A fault is what is wrong with a file. One that is not certain gives only a warning."""

    code: str
    what: str
    is_certain: bool = True


class File(NamedTuple):
    """This is an open file, with its size and its first bytes."""

    fd: int
    size: int
    head: bytes

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self.fd, min(length, self.size - offset), offset) if 0 <= offset < self.size else b""

    def tail(self, length: int) -> bytes:
        return self.read(max(self.size - length, 0), length)

    def begins(self, *magics: bytes) -> bool:
        """Tell whether the file begins with one of the magic numbers, even if it was cut within the number."""
        return any(self.head.startswith(magic) or magic.startswith(self.head) for magic in magics)


def _short(file: File, expected: int, why: str = "its header") -> Fault:
    return Fault("cut-file", f"it is cut short: {why} calls for {expected:,} bytes, and it has {file.size:,}")


def _no_end(what: str) -> Fault:
    return Fault("cut-file", f"it is cut short: {what} is missing")


def _not_a(what: str) -> Fault:
    return Fault("bad-format", f"it is not {what}")


def _binary(file: File) -> Optional[Fault]:
    """Check a .bin file that is a token shard or a PyTorch file. Any other passes."""
    width = _TOKEN_WIDTHS.get(file.head[:8])
    if width is None:
        return _checkpoint(file)
    if file.size < 1024:
        return _short(file, 1024, "a token shard's header alone")
    expected = 1024 + width * int.from_bytes(file.head[8:12], "little")
    if file.size > expected:
        return Fault("bad-format", f"its header calls for {expected:,} bytes, and it has {file.size:,}")
    return _short(file, expected) if file.size < expected else None


def _checkpoint(file: File) -> Optional[Fault]:
    """Check a PyTorch file that is a zip archive. Before PyTorch 1.6 it was a bare pickle, which passes."""
    return _zip(file) if file.head.startswith(b"PK\x03\x04") else None


def _zip(file: File) -> Optional[Fault]:
    for length in (128, 66000):
        tail = file.tail(length)
        at = tail.rfind(b"PK\x05\x06")
        if at >= 0 and len(tail) - at >= 22:
            size, offset = struct.unpack_from("<2I", tail, at + 12)
            fits = 0xFFFFFFFF in (size, offset) or size + offset <= file.size - len(tail) + at
            return None if fits else Fault("cut-file", "a part of it is missing: its index lies beyond its end")
    return _no_end("the zip archive's index") if file.begins(b"PK\x03\x04") else _not_a("a zip archive")


def _npy(file: File) -> Optional[Fault]:
    if not file.begins(b"\x93NUMPY"):
        # numpy.load goes by content, and raw arrays are often given this name.
        return _checkpoint(file) if file.begins(b"PK", b"\x80") else _not_a("a NumPy file")._replace(is_certain=False)
    start = 10 if file.head[6:7] == b"\x01" else 12
    end = start + int.from_bytes(file.head[8:start], "little")
    if end > file.size:
        return _short(file, end)
    header = file.head[start:end] if end <= len(file.head) else file.read(start, min(end - start, 65536))
    fields = _NPY_FIELDS.search(header.decode("latin-1"))
    if not fields:
        return None if b"shape" in header or end > 65536 else Fault("bad-format", "its NumPy header is damaged")
    count = _item_size(fields.group(1))
    for number in re.findall(r"\d{1,19}", fields.group(2))[:64]:
        count *= int(number)
    return _short(file, end + count) if file.size < end + count else None


def _item_size(descr: str) -> int:
    """Return a lower bound on the bytes of one item of a NumPy dtype. It is 0 for objects, which are pickled."""
    types = [descr.strip("'\"")] if descr[:1] != "[" else re.findall(r""", *['"]([<>|][^'"]+)['"]""", descr)
    found = [_DTYPE.fullmatch(name) for name in types]
    if not all(found) or re.search(r"\(0,|, 0\)", descr):
        return 0
    return sum(int(each.group(2)) * {"U": 4, "O": 0}.get(each.group(1), 1) for each in found if each)


def _safetensors(file: File) -> Optional[Fault]:
    length = int.from_bytes(file.head[:8], "little")
    if file.size > 8 and (length > 100 << 20 or not file.head[8:].lstrip().startswith(b"{")):
        return _not_a("a safetensors file")
    if 8 + length > file.size or file.size <= 8:
        return _short(file, max(8 + length, 10))
    if length > _LONGEST_HEADER:
        return None
    try:
        tensors = json.loads(file.read(8, length).decode())
        tensors.pop("__metadata__", None)
        ends = [int(entry["data_offsets"][1]) for entry in tensors.values()]
        misfits = [name for name, entry in tensors.items() if not _fits_its_bytes(entry)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        return Fault("bad-format", "its safetensors header is damaged")
    if misfits:
        return Fault("bad-format", f"the shape of its tensor {misfits[0][:80]!r} does not fit its bytes")
    expected = 8 + length + max([0, *ends])
    if file.size > expected:
        return Fault("bad-format", f"it has {file.size - expected:,} bytes more than its header calls for")
    return _short(file, min(expected, 1 << 64)) if file.size < expected else None


def _fits_its_bytes(tensor: Dict[str, Any]) -> bool:
    """Tell whether a tensor's shape and type agree with its range of bytes.

    A type's name begins with its kind and its bits, as in BF16 and F8_E4M3. A type that is named otherwise passes.
    """
    named = re.match(r"[A-Z]+([0-9]+)", tensor.get("dtype", ""))
    if not named or "shape" not in tensor:
        return True
    bits = int(named.group(1))
    for length in tensor["shape"]:
        bits *= int(length)
    start, end = tensor["data_offsets"]
    return bits == 8 * (int(end) - int(start))


def _parquet(file: File) -> Optional[Fault]:
    if not file.begins(b"PAR1", b"PARE"):
        return _not_a("a Parquet file")
    tail = file.tail(8)
    is_whole = tail[4:] in (b"PAR1", b"PARE") and int.from_bytes(tail[:4], "little") + 12 <= file.size
    return None if is_whole else _no_end("its Parquet footer")


def _arrow(file: File) -> Optional[Fault]:
    if file.begins(b"ARROW1"):
        tail = file.tail(10)
        is_whole = tail[4:] == b"ARROW1" and int.from_bytes(tail[:4], "little") + 18 <= file.size
        return None if is_whole else _no_end("its Arrow footer")
    if file.begins(b"\xff" * 4) and file.tail(8) != b"\xff" * 4 + bytes(4):
        # A stream loads without its end marker, but each of its messages fills a multiple of 8 bytes.
        return _no_end("the end of its Arrow stream")._replace(is_certain=bool(file.size % 8))
    return None


def _tar(file: File) -> Optional[Fault]:
    if file.head[257:262] != b"ustar":
        is_other = file.begins(b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5", b"\x80", b"PK")  # Such as model.pth.tar.
        return _checkpoint(file) if is_other or file.size >= 512 else _short(file, 512, "a tar header alone")
    if file.size % 512 or any(file.tail(1024)):
        return _no_end("the end of the tar archive")
    offset = 0
    for _ in range(_TAR_MEMBERS):  # A large member full of zeros would pass for the end.
        header = file.read(offset, 512)
        size = header[124:136].strip(b"\0 ")
        if header[257:262] != b"ustar" or not re.fullmatch(rb"[0-7]+", size) or header[156:157] == b"S":
            break
        offset += 512 + -(-int(size, 8) // 512) * 512
    return _short(file, offset + 1024) if offset + 1024 > file.size else None


def _sentencepiece(file: File) -> Optional[Fault]:
    head = file.head
    if not (len(head) > 3 and head[0] == head[2] == 0x0A and head[4 + head[3] :][:1] == b"\x15"):
        return None  # Many other things are called .model.
    if file.size > _LONGEST_HEADER:
        return None
    data, at, seen = file.read(0, file.size), 0, set()
    while at < len(data):
        tag, at = _varint(data, at)
        length, at = _varint(data, at)
        if tag & 7 != 2:
            return Fault("bad-format", "its sentencepiece model is damaged")
        seen.add(tag)
        at += length
    return None if at == len(data) and {0x12, 0x1A} <= seen else _no_end("the end of the sentencepiece model")


def _varint(data: bytes, at: int) -> Tuple[int, int]:
    """Return the protobuf varint at that offset, and the offset after it, which is past the end if it is cut."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    return 2, len(data) + 1


def _json_lines(file: File) -> Optional[Fault]:
    """Check the first and the last line of a JSON Lines file."""
    if file.begins(b"\xff\xfe", b"\xfe\xff"):
        return Fault("bad-format", "it is UTF-16, which few loaders read", is_certain=False)
    for length in (4096, _LONGEST_ROW):
        tail = file.tail(length)
        before, newline, last = tail.rstrip().replace(b"\r", b"\n").rpartition(b"\n")
        if newline or len(tail) == file.size:
            break
    else:
        return None
    first = file.head.lstrip().replace(b"\r", b"\n").partition(b"\n")
    if first[1] and not _is_json(first[0]):
        return Fault("bad-format", "its first line is not JSON", is_certain=False)
    if last.strip() and not _is_json(last) and (not before or before.rstrip().endswith((b"}", b"]", b'"'))):
        return Fault("cut-file", "it is cut short: its last line is not whole JSON")
    return None if not last.strip() or _is_json(last) else Fault("cut-file", "its last line is not JSON", False)


def _is_json(row: bytes) -> bool:
    try:
        json.loads(row.decode("utf-8-sig", "replace"), strict=False, parse_int=_ignore)
    except ValueError:
        return False
    except RecursionError:
        pass
    return True


def _ignore(text: str) -> Any:
    return None


def _gzip(file: File) -> Optional[Fault]:
    if not file.begins(b"\x1f\x8b"):
        return _not_a("gzip data")._replace(is_certain=False)  # A browser may have unpacked it.
    return _no_end("the end of the gzip data") if file.size < 20 else None


READERS: Dict[str, Callable[[File], Optional[Fault]]] = {
    "bin": _binary,
    **dict.fromkeys(("pt", "pth", "ckpt"), _checkpoint),
    **dict.fromkeys(("npz", "zip"), _zip),
    "npy": _npy,
    "safetensors": _safetensors,
    "parquet": _parquet,
    **dict.fromkeys(("arrow", "feather"), _arrow),
    "tar": _tar,
    "model": _sentencepiece,
    **dict.fromkeys(("jsonl", "ndjson"), _json_lines),
    **dict.fromkeys(("gz", "tgz"), _gzip),
}
