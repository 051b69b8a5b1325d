"""`--deep`: decompress a file and read it through."""

import importlib
import tarfile
import zipfile
from typing import IO, Optional

from .structures import Fault, is_json

_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
_BLOCK_BYTES = 1 << 20
_LONGEST_ROW = 32 << 20


def read_through(path: str, head: bytes) -> Optional[Fault]:
    codec = next((name for magic, name in _CODECS.items() if head.startswith(magic)), None)
    kinds = path.lower().rpartition("/")[2].split(".")[1:]
    try:
        if head.startswith(b"PK\x03\x04"):
            return _zip(path)
        is_packed = codec and kinds[-1] in ("gz", "tgz", "bz2", "xz", "tar")
        with (importlib.import_module(codec or "").open if is_packed else open)(path, "rb") as stream:
            if "jsonl" in kinds[-2:] and (is_packed or kinds[-1] == "jsonl"):
                return _rows(stream)
            is_tar = stream.read(512)[257:262] == b"ustar"
            stream.seek(0)
            return _members(stream) if is_tar else _drain(stream)
    except (ImportError, NotImplementedError):
        return None
    except EOFError:
        return Fault("cut-file", "it is cut short: its compressed data ends early")
    except Exception as error:  # Each codec has errors of its own.
        return Fault("bad-format", f"it cannot be read through: {error}")


def _drain(stream: IO[bytes]) -> Optional[Fault]:
    while stream.read(_BLOCK_BYTES):
        pass
    return None


def _zip(path: str) -> Optional[Fault]:
    with zipfile.ZipFile(path) as archive:
        # PyTorch can be told to leave checksums out.
        for member in (each for each in archive.infolist() if each.CRC and not each.flag_bits & 1):
            with archive.open(member) as stream:
                _drain(stream)
    return None


def _rows(stream: IO[bytes]) -> Optional[Fault]:
    for number, row in enumerate(iter(lambda: stream.readline(_LONGEST_ROW), b""), 1):
        if len(row) == _LONGEST_ROW:
            return _drain(stream)
        if row.strip() and not is_json(row) and not all(map(is_json, row.strip().split(b"\r"))):
            return Fault("bad-format", f"line {number:,} is not JSON")
    return None


def _members(stream: IO[bytes]) -> Optional[Fault]:
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        while archive.next():
            archive.members = []  # type: ignore[attr-defined]
        stream.seek(archive.offset)
        if stream.read(1024) != bytes(1024):  # tarfile takes a cut or a damaged header for the end.
            return Fault("cut-file", f"the tar archive breaks off after {archive.offset:,} bytes")
    return _drain(stream)
