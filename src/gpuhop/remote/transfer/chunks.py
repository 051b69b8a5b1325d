"""These endpoints read and write files a batch of chunks at a time, over the connection that serves calls."""

import os
from typing import List, NamedTuple, Optional

from ..jobdir.outputs import Version, version_of
from ..system import wire


class Range(NamedTuple):
    """A range is a part of a file that is to be read."""

    path: str
    offset: int
    length: int


class Content(NamedTuple):
    """This is the content of a range, and the version that its file had just after it was read."""

    data: bytes
    version: Version


class Chunk(NamedTuple):
    """A chunk is a part of a file that is being uploaded."""

    path: str
    offset: int
    data: bytes
    is_last: bool


@wire.endpoint
def read(ranges: List[Range]) -> List[Optional[Content]]:
    """Return the content of each range, or None for a file that is gone."""
    contents: List[Optional[Content]] = []
    for path, offset, length in ranges:
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                contents.append(Content(file.read(length), version_of(os.fstat(file.fileno()))))
        except FileNotFoundError:
            contents.append(None)
    return contents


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
