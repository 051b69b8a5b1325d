"""These endpoints read and write files a batch of chunks at a time, over the connection that serves calls."""

import os
from typing import Iterator, List, NamedTuple, Optional, Tuple

from ..jobdir.outputs import Version, version_of
from ..system import wire

_PIECE_BYTES = 1 << 20


class Range(NamedTuple):
    """A range is the rest of one version of a file."""

    path: str
    offset: int
    version: Version


class Chunk(NamedTuple):
    """A chunk is a part of a file that is being uploaded."""

    path: str
    offset: int
    data: bytes
    is_last: bool


@wire.endpoint
def read(ranges: List[Range]) -> Iterator[Tuple[int, bytes, Optional[Version]]]:
    """Yield pieces of each range: its number, the data, and the version that the file had just after they were read.

    A range ends early with another version if its file has changed, or with None if that is gone.
    """
    for number, (path, offset, wanted) in enumerate(ranges):
        try:
            with open(path, "rb", buffering=0) as file:
                file.seek(offset)
                while True:
                    data = file.read(min(wanted.size - offset, _PIECE_BYTES))
                    offset += len(data)
                    version = version_of(os.fstat(file.fileno()))
                    is_short = not data and offset < wanted.size
                    yield number, data, None if is_short and version == wanted else version
                    if version != wanted or is_short or offset >= wanted.size:
                        break
        except FileNotFoundError:
            yield number, b"", None


@wire.endpoint
def write(chunks: List[Chunk], job_id: str, mode: int, sync: bool) -> None:
    """Write each chunk to a hidden file, which gets its real name with the last one.

    The hidden name ends with the job's id, by which `snapshots.prune` knows that it is in use.
    """
    for path, offset, data, is_last in chunks:
        folder, name = os.path.split(path)
        tmp = f"{folder}/.{name}.{job_id}"
        if not offset and not os.path.isdir(folder):
            os.makedirs(folder, exist_ok=True)
        write_at(tmp, offset, data, mode, sync and is_last)
        if is_last:
            os.replace(tmp, path)


def write_at(path: str, offset: int, data: bytes, mode: int, sync: bool = False) -> None:
    """Replace all of a partial file from `offset` on with `data`. A link is never followed."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode), "wb") as file:
        if file.seek(0, os.SEEK_END) != offset:  # ext4 flushes a file when it is closed after a truncate to nothing.
            file.truncate(offset)
            file.seek(offset)
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())
