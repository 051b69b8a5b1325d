"""The log stream carries the changes to a job folder in chunks, from which the client keeps a mirror."""

import base64
import os
import zlib
from typing import Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

from ..jobdir import file_access, paths, starts
from ..jobdir.journal import JournalParser
from ..system import files, wire

MARK = b"@gpuhop "
WHOLE = -1

_CHUNK_BYTES = 1 << 16


class Chunk(NamedTuple):
    """A chunk is part of a file, or the whole of one."""

    path: str  # Within the job folder.
    at: int  # An offset, or WHOLE.
    data: bytes
    stamp: Optional[List[int]] = None  # The modification time and mode of a kept file.


def to_line(number: int, chunk: Chunk, compress: bool = False) -> bytes:
    """Encode a chunk as a numbered line. Unless it is compressed, its text stays readable in the pod's log."""
    fields: files.Json = {"n": number, "path": chunk.path, "at": chunk.at}
    if compress:
        fields.update(zlib=base64.b64encode(zlib.compress(chunk.data)).decode(), stamp=chunk.stamp)
    else:
        fields["text"] = os.fsdecode(chunk.data)
    return MARK + files.dumps(fields)


def from_line(line: bytes) -> Optional[Tuple[int, Chunk]]:
    """Return a line's number and chunk. Return None for any other line, and for one that a rotation has cut."""
    try:
        fields = files.loads(line.partition(MARK)[2])
        data = zlib.decompress(base64.b64decode(fields["zlib"])) if "zlib" in fields else os.fsencode(fields["text"])
        return fields["n"], Chunk(fields["path"], fields["at"], data, fields.get("stamp"))
    except (ValueError, KeyError, TypeError, zlib.error):
        return None


def sizes(folder: str) -> Dict[str, int]:
    """Return the size of each log and journal in a job folder."""
    tops = [paths.LOGS] + [f"{paths.STARTS}/{name}" for name in files.list_folder(f"{folder}/{paths.STARTS}")]
    names = (f"{top}/{name}" for top in tops for name in files.list_folder(f"{folder}/{top}"))
    return {name: os.path.getsize(f"{folder}/{name}") for name in names if name.endswith((".log", ".jsonl"))}


class LogStreamWriter:
    """This turns what is new in a shard's files into chunks.

    A task's log comes before the event that ends it, and a journal before the summary that counts it.
    """

    def __init__(self, folder: str, shard: int, known: Dict[str, int]) -> None:
        """Begin where the reader is. `known` has the size of each log and journal that the reader holds."""
        self._folder = folder
        self._shard = shard
        self._sent = dict(known)
        self._documents: Dict[str, bytes] = {}
        self._journals: Dict[str, Tuple[JournalParser, int]] = {}
        self._open_logs: Dict[int, List[str]] = {}
        self._finished: Set[str] = set()

    def chunks(self) -> Iterator[Chunk]:
        """Yield all that has changed since the last call."""
        for start in starts.list_starts(self._folder, self._shard):
            if start not in self._finished:
                yield from self._of_start(start)
        for name in files.list_folder(f"{self._folder}/{paths.SUBMISSIONS}") if self._finished else ():
            if f"{paths.SUBMISSIONS}/{name}".startswith(paths.NOTIFY_ATTEMPTS):
                yield from self.document(f"{paths.SUBMISSIONS}/{name}")

    def appended(self, path: str, until: Optional[int] = None) -> Iterator[Chunk]:
        """Yield what has been appended to a file since it was last sent, up to the offset `until`."""
        at = self._sent.get(path, 0)
        try:
            until = os.path.getsize(f"{self._folder}/{path}") if until is None else until
        except FileNotFoundError:
            return
        while at < until:
            data = file_access.read(f"{self._folder}/{path}", at, min(_CHUNK_BYTES, until - at))
            if not data:
                return
            self._sent[path] = at + len(data)
            yield Chunk(path, at, data)
            at += len(data)

    def document(self, path: str) -> List[Chunk]:
        """Return a whole file as one chunk, or no chunk if it is missing, empty or unchanged."""
        data = file_access.read(f"{self._folder}/{path}", 0, -1)
        if not data or data == self._documents.get(path):
            return []
        self._documents[path] = data
        return [Chunk(path, WHOLE, data)]

    def _of_start(self, start: str) -> Iterator[Chunk]:
        summary = self.document(paths.summary(start))
        yield from self.document(paths.owner(start)) + self.document(paths.environment(start))
        has_ended = bool(summary and files.loads(summary[0].data).get("ended"))
        if has_ended and start in self._journals:  # Whole again, for a reader of a log that has been rotated.
            self._sent.pop(paths.usage(start), None)
            self._sent.pop(paths.script_output(start), None)
        parser, offset = self._journals.get(start) or (JournalParser(), 0)
        data = file_access.read(f"{self._folder}/{paths.journal(start)}", offset, -1) or b""
        self._journals[start] = parser, offset + len(data)
        for event in parser.feed(data):
            if event["event"] in ("started", "ended"):
                for log in self._open_logs.pop(event["task"], []):
                    yield from self.appended(log)
                    self._sent.pop(log, None)
            if event["event"] == "started":
                members = range(event.get("members", 1))
                self._open_logs[event["task"]] = [paths.task_log(event["task"], event["attempt"], m) for m in members]
        open_logs = [log for logs in self._open_logs.values() for log in logs]
        of_start = [paths.setup_log(start, 0), paths.runner_log(start), paths.usage(start), paths.script_output(start)]
        for log in [*of_start, *open_logs]:
            yield from self.appended(log)
        yield from self.appended(paths.journal(start), offset + len(data))
        yield from summary
        if has_ended:
            self._finished.add(start)


_writers: Dict[Tuple[str, int, int], LogStreamWriter] = {}


@wire.endpoint
def changes(folder: str, number: int, shard: int, known: Optional[Dict[str, int]]) -> Iterator[Optional[Chunk]]:
    """Yield the new chunks. Without `known`, go on from the last call, or yield None if this process has had none."""
    key = folder, number, shard
    if known is not None:
        _writers[key] = LogStreamWriter(folder, shard, known)
    if key in _writers:
        yield from _with_exit_manifest(_writers[key], paths.exit_manifest(number, shard))
    else:
        yield None


def _with_exit_manifest(writer: LogStreamWriter, path: str) -> Iterator[Chunk]:
    """Yield the new chunks and then the exit manifest, which is read first so that nothing is missing before it."""
    exit_manifest = writer.document(path)
    yield from writer.chunks()
    yield from exit_manifest
