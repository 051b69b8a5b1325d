"""A `CallFile` writes `calls.bin`, and stores only once the bytes that calls share."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterator
from typing import IO, Any

import xxhash

from ...remote.jobdir import calls
from ...remote.system import files
from ...remote.system.files import Json

_REMEMBERED_CHUNKS = 32_768  # Pickle writes chunks of 64 KB, and each larger buffer as one.


class CallFile:
    """This appends records to `calls.bin`. One thread at a time may write."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.size = calls.FIRST_RECORD  # Up to the end of the last whole record.
        self.is_in_a_record = False
        self._position = self.size
        self._offsets: OrderedDict[bytes, int] = OrderedDict()  # By a chunk's digest, the most recently used last.

    @contextlib.contextmanager
    def record(self, kind: int) -> Iterator[Json]:
        """Append a record, whose data the block stores and whose fields it fills in. If it raises, none is added."""
        fields: Json = {}
        self._position = data_offset = self.size + calls.HEADER.size
        try:
            self.is_in_a_record = True
            yield fields
            packed = files.dumps(fields)
            files.write_at(self.file.fileno(), packed, self._position)
            header = calls.HEADER.pack(kind, self._position - data_offset, len(packed))
            files.write_at(self.file.fileno(), header, self.size)
        except BaseException:
            self._offsets = OrderedDict((digest, at) for digest, at in self._offsets.items() if at < self.size)
            os.ftruncate(self.file.fileno(), self.size)
            raise
        else:
            self.size = self._position + len(packed)
        finally:
            self.is_in_a_record = False

    def append(self, kind: int, **fields: object) -> None:
        """Append a record that has no data."""
        with self.record(kind) as own:
            own.update(fields)

    def continue_in(self, path: str) -> None:
        """Append from now on to that copy of the file."""
        self.file.close()
        self.file = open(path, "r+b", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        self.file.close()

    def commit(self) -> None:
        calls.commit(self.file.fileno(), self.size)

    def store(self, chunk: Any, is_shared: bool) -> int:
        """Add a chunk to the record's data, and return its offset. One that `is_shared` may be stored already."""
        offset = self._position
        if is_shared:
            digest = xxhash.xxh3_128_digest(chunk)
            if digest in self._offsets:
                self._offsets.move_to_end(digest)
                return self._offsets[digest]
            self._offsets[digest] = offset
            if len(self._offsets) > _REMEMBERED_CHUNKS:
                self._offsets.popitem(last=False)
        files.write_at(self.file.fileno(), chunk, offset)
        self._position += len(chunk)
        return offset


class ExtentWriter:
    """A pickler writes to this as to a file. `extents` then says where its bytes are in the `CallFile`."""

    def __init__(self, file: CallFile, least_shared_bytes: int) -> None:
        self._file = file
        self._least_shared_bytes = least_shared_bytes
        self.extents: list[list[int]] = []
        self.size = 0

    def write(self, chunk: bytes) -> None:
        self.size += len(chunk)
        offset = self._file.store(chunk, is_shared=len(chunk) >= self._least_shared_bytes)
        if self.extents and sum(self.extents[-1]) == offset:
            self.extents[-1][1] += len(chunk)
        else:
            self.extents.append([offset, len(chunk)])
