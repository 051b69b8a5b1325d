"""These checks of `--deep` decompress a file and read all of it."""

import codecs
import importlib
import json
import os
import pickletools
import re
import tarfile
import zipfile
from typing import IO, Optional

from .file_formats import Fault

_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
_BLOCK_BYTES = 1 << 20
_LONGEST_ROW = 32 << 20
_LARGEST_JSON = 64 << 20
_WEIGHTS = re.compile(r"pytorch_model|adapter_model")
_SIGNATURES = {"h5": b"\x89HDF", "hdf5": b"\x89HDF", "gguf": b"GGUF", "zst": b"\x28\xb5"}


def read_through(path: str, head: bytes) -> Optional[Fault]:
    """Read a whole file and return its fault, if any. `head` is its first bytes."""
    codec = next((name for magic, name in _CODECS.items() if head.startswith(magic)), None)
    kinds = path.lower().rpartition("/")[2].split(".")[1:]
    try:
        if head.startswith(b"PK\x03\x04"):
            return _zip(path)
        is_packed = codec and kinds[-1] in ("gz", "tgz", "bz2", "xz", "tar")
        open_file = importlib.import_module(codec or "").open if is_packed else open
        with open_file(path, "rb") as stream:
            kind = kinds[-2] if is_packed and len(kinds) > 1 else kinds[-1]
            start = stream.read(512)
            stream.seek(0)
            if start[257:262] == b"ustar":
                return _members(stream)
            return _content(stream, kind, start, path) or _drain(stream)
    except (ImportError, NotImplementedError):
        return None
    except EOFError:
        return Fault("cut-file", "it is cut short: its compressed data ends early")
    except Exception as error:  # Each codec has errors of its own.
        return Fault("bad-format", f"it cannot be read through: {error}")


def _content(stream: IO[bytes], kind: str, start: bytes, path: str) -> Optional[Fault]:
    """Check a decompressed stream as the type of file that the suffix `kind` names."""
    if kind == "bin" and _WEIGHTS.search(os.path.basename(path)):
        kind = "pt"
    if start and not any(start) and _is_all_zeros(stream):
        # A raw array may really hold only zeros.
        return Fault("bad-format", "it holds nothing but zero bytes", is_certain=kind not in ("bin", "tar"))
    stream.seek(0)
    if kind in ("jsonl", "ndjson"):
        return _rows(stream)
    if kind == "json":
        return _json(stream)
    if kind in ("csv", "tsv"):
        return _text(stream)
    if kind in ("pt", "pth", "ckpt", "pkl", "pickle") and "-packages/" not in os.path.abspath(path):
        return _pickle(stream, start, is_checkpoint=kind not in ("pkl", "pickle"))
    if kind == "safetensors":
        stream.seek(8 + int.from_bytes(start[:8], "little"))
        if stream.read(1) == b"\0" and _is_all_zeros(stream):
            return Fault("bad-format", "all its weights are zero", is_certain=False)
    if kind in _SIGNATURES and not start.startswith(_SIGNATURES[kind]):
        return Fault("bad-format", f"it does not begin as a .{kind} file does", is_certain=False)
    return None


def _is_all_zeros(stream: IO[bytes]) -> bool:
    return all(block.count(0) == len(block) for block in iter(lambda: stream.read(_BLOCK_BYTES), b""))


def _pickle(stream: IO[bytes], start: bytes, is_checkpoint: bool) -> Optional[Fault]:
    """Walk through its first pickle without running it. joblib puts raw arrays inside one, so nothing is certain."""
    if is_checkpoint and not start.startswith(b"\x80"):
        return Fault("bad-format", "it is neither a zip archive nor a pickle, as torch.load needs", not any(start[:2]))
    if not start.startswith(b"\x80") or b"joblib" in stream.read(_BLOCK_BYTES):
        return None
    stream.seek(0)
    try:
        for _ in pickletools.genops(stream):
            pass
    except (ValueError, MemoryError, OverflowError) as error:
        return Fault("cut-file", f"its pickle is cut short or damaged: {str(error)[:80]}", is_certain=False)
    return None


def _json(stream: IO[bytes]) -> Optional[Fault]:
    """Check that a .json file holds JSON or, as many do, JSON Lines."""
    data = stream.read(_LARGEST_JSON + 1)
    if len(data) > _LARGEST_JSON:
        stream.seek(0)
        return _text(stream)
    fault = _why_not_json(data)
    stream.seek(0)
    return Fault("bad-format", f"it {fault}") if fault and _rows(stream) else None


def _text(stream: IO[bytes]) -> Optional[Fault]:
    """Check that a stream is UTF-8."""
    try:
        for _ in codecs.iterdecode(iter(lambda: stream.read(_BLOCK_BYTES), b""), "utf-8"):
            pass
    except UnicodeDecodeError:
        return Fault("bad-format", "it is not UTF-8, so its reader must be told its encoding", is_certain=False)
    return None


def _why_not_json(data: bytes) -> Optional[str]:
    """Return why the data is not JSON, or None. This is as strict as Python's `json` on a file opened as UTF-8."""
    try:
        json.loads(data.decode("utf-8-sig"), parse_int=len)
    except UnicodeDecodeError:
        return "is not UTF-8"
    except ValueError as error:
        return f"is not JSON ({str(error).partition(':')[0]})"
    except RecursionError:
        return "is nested too deeply"
    return None


def _drain(stream: IO[bytes]) -> Optional[Fault]:
    """Read a stream to its end, so that its decompressor raises if it is damaged."""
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
    """Check that each line is JSON."""
    for number, row in enumerate(iter(lambda: stream.readline(_LONGEST_ROW), b""), 1):
        if len(row) == _LONGEST_ROW:
            return _drain(stream)
        fault = _why_not_json(row) if row.strip() else None
        if fault and any(map(_why_not_json, row.strip().split(b"\r"))):
            return Fault("bad-format", f"line {number:,} {fault}")
    return None


def _members(stream: IO[bytes]) -> Optional[Fault]:
    """Check that a tar archive can be read up to its end marker."""
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        while archive.next():
            archive.members = []  # type: ignore[attr-defined]
        stream.seek(archive.offset)
        if stream.read(1024) != bytes(1024):  # tarfile takes a cut or a damaged header for the end.
            return Fault("cut-file", f"the tar archive breaks off after {archive.offset:,} bytes")
    return _drain(stream)
