"""A `Reader` parses a Chrome trace in chunks, so that its memory does not grow with the size of the file."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from decimal import Decimal
from io import BufferedReader
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from ...remote.system import formatting
from ...remote.system.errors import GpuhopError

CHUNK_BYTES = 1 << 18

_Time = TypeVar("_Time")
_OPENING = re.compile(rb'\A(?:\xef\xbb\xbf)?\s*\[|"traceEvents"\s*:\s*\[')
_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*[\[{]")
_RANK = re.compile(rb'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*"?(\d{1,9})')
_BETWEEN = re.compile(rb"\}\s*,\s*(?=\{)")
_NEXT_EVENT = re.compile(r'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args)")')
_FILLER = re.compile(r"[\s,]*")
_BARE_NA = re.compile(r'(?<=":)\s*N/A(?=\s*[,}])')  # Old Kineto wrote these.
_LENIENT = json.JSONDecoder(strict=False, parse_float=Decimal)
_CUTS_TRIED = 4
_LARGEST_EVENT_BYTES = 1 << 24
_METADATA_BYTES = 1 << 24


class NotATrace(GpuhopError):
    """The file is not a usable Chrome trace."""


class Args(msgspec.Struct, gc=False):
    """`Args` holds the few of an event's arguments that are used."""

    device: Any = None
    name: Any = None
    step_num: Any = None


class Event(msgspec.Struct, Generic[_Time], gc=False):
    """An `Event` is one entry of `traceEvents`, with Chrome's field names. Times are in microseconds."""

    ph: str = ""
    cat: str | None = None
    name: str | int | None = None
    pid: int | float | str | None = None
    tid: int | float | str | None = None
    ts: _Time | None = None
    dur: int | float | None = None
    args: Args | None = None


# A float holds microseconds to the nanosecond only below 2**43. Larger ones need the second, slower decoder.
_QUICK = msgspec.json.Decoder(list[Event[int | Annotated[float, msgspec.Meta(lt=2.0**43)]]])
_EXACT = msgspec.json.Decoder(list[Event[Decimal]], strict=False)


class Reader:
    """Iterating over a `Reader` yields lists of events. `rank` and `warnings` are known once it has ended."""

    def __init__(self, file: BufferedReader, name: str) -> None:
        self.rank: int | None = None
        self.warnings: list[str] = []
        self._file = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        self._name = name
        self._decoder: msgspec.json.Decoder[Any] = _QUICK
        self._is_broken = self._is_closed = False
        self._damaged = 0

    def __iter__(self) -> Iterator[list[Event[Any]]]:
        rest, has_more = self._skip_to_events(), True
        while has_more and not self._is_closed:
            if len(rest) > _LARGEST_EVENT_BYTES:
                raise NotATrace(
                    f"{self._name} has an event that is over {_LARGEST_EVENT_BYTES >> 20} MB or nested too deeply"
                )
            chunk = self._read(max(CHUNK_BYTES, len(rest)))
            has_more = bool(chunk)
            data = rest + chunk
            decoded = self._decode_whole_events(data) if has_more else None
            if decoded is None:
                decoded = self._decode_one_by_one(data)
            events, rest = decoded
            yield events
        if self._is_closed:
            self._read_rank(rest + self._read(_METADATA_BYTES))
        else:
            self.warnings.append(f"{self._name} is cut short, and was read as far as it goes")
        if self._damaged:
            self.warnings.append(f"{self._name}: left out {formatting.count(self._damaged, 'damaged event')}")

    def _read(self, size: int) -> bytes:
        """Read up to `size` bytes. A truncated or damaged gzip stream counts as the end of the file."""
        parts = []
        try:
            while size > 0 and not self._is_broken and (part := self._file.read1(size)):
                parts.append(part)
                size -= len(part)
        except EOFError:
            self._is_broken = True
        except (zlib.error, gzip.BadGzipFile) as error:
            self._is_broken = True
            self.warnings.append(f"{self._name} is damaged, so its figures may be wrong: {error}")
        return b"".join(parts)

    def _skip_to_events(self) -> bytes:
        """Read past the opening bracket of the list of events, and return the bytes that were read beyond it."""
        head = self._read(max(CHUNK_BYTES, 1024))
        if not _START.match(head):
            what = f"it begins {head[:30]!r}" if head.strip() else "it is empty"
            raise NotATrace(f"{self._name} is not a Chrome trace: {what}. Give a .json or .json.gz file")
        while not (opening := _OPENING.search(head)):
            self._read_rank(head)
            if not (chunk := self._read(CHUNK_BYTES)):
                raise NotATrace(
                    f"{self._name} is not a Chrome trace: it has no traceEvents. `gpuhop run --profile` records one"
                )
            head = b"}" + head[-1024:] + chunk  # Not to be taken for the file's start.
        self._read_rank(head[: opening.start()])
        return head[opening.end() :]

    def _read_rank(self, metadata: bytes) -> None:
        if found := _RANK.search(metadata):
            self.rank = int(found[1])

    def _decode_whole_events(self, data: bytes) -> tuple[list[Event[Any]], bytes] | None:
        """Decode `data` up to its last whole event, and return the events and the rest, or None on failure.

        A cut inside a string or a nested value cannot decode, so it is never mistaken for the end of an event.
        """
        end = len(data)
        for _ in range(_CUTS_TRIED):
            while (end := data.rfind(b"}", 0, end)) >= 0 and not (between := _BETWEEN.match(data, end)):
                pass
            if end < 0 or not between:
                break
            try:
                return self._decode(b"".join((b"[", memoryview(data)[: end + 1], b"]"))), data[between.end() :]
            except (ValueError, RecursionError):
                continue
        return None

    def _decode(self, array: bytes) -> list[Event[Any]]:
        try:
            events: list[Event[Any]] = self._decoder.decode(array)
        except msgspec.ValidationError:
            self._decoder = _EXACT
            events = _EXACT.decode(array)
        return events

    def _decode_one_by_one(self, data: bytes) -> tuple[list[Event[Any]], bytes]:
        """Decode events slowly and leniently, and return them and the undecoded rest.

        This handles the end of the list of events, and text that is not quite JSON.
        """
        text = _BARE_NA.sub("null", data.decode(errors="surrogateescape"))
        events, at = [], 0
        while (at := _FILLER.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            if text[at] == "]":
                self._is_closed = True
                break
            try:
                value, at = _LENIENT.raw_decode(text, at)
                events.append(_convert(value))
            except (json.JSONDecodeError, RecursionError) as error:
                is_unfinished = str(error).startswith("Unterminated")
                if is_unfinished or not (after := _NEXT_EVENT.search(text, getattr(error, "pos", at))):
                    break
                at = after.end()
                self._damaged += 1
            except ValueError:
                self._damaged += 1
        return events, text[at:].encode(errors="surrogateescape")


def _convert(value: Any) -> Event[Any]:
    """Convert leniently parsed JSON to an event, or raise ValueError."""
    if not isinstance(value, dict):
        raise ValueError("not an event")
    if not isinstance(value.get("args"), dict):
        value["args"] = None
    if isinstance(value.get("dur"), Decimal):
        value["dur"] = float(value["dur"])
    for key in ("name", "cat"):
        if value.get(key) is not None:
            value[key] = str(value[key]).encode(errors="replace").decode()
    return msgspec.convert(value, Event[Decimal], strict=False)
