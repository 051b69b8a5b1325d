"""The two ends of a `cp` exchange these messages. The client stands between them, and passes the messages on.

sender                 receiver
Source
                       Destination, then Ready after the client's Arrival
Total (after Ready)
Listing         ->     Wanted         A batch of the source, depth first. This is the one round trip
Contents        ->                    The wanted files, in order; many small ones to a message
End             ->     Copied
"""

import hashlib
import os
import re
from typing import Any, List, NamedTuple, Optional, Tuple

FILE, LINK, FOLDER, END_OF_FOLDER = "f", "l", "d", "e"
SAME, DROPPED = "same", "dropped"
CHUNK_BYTES = 256 << 10
PART = re.compile(r"\.gpuhop-([0-9a-f]{16})-[0-9a-f]{8}\.part\Z")

# Kind, name, size (of a link, where it leads), time in ns, mode. A name is "" for the top, and otherwise "/a/b".
Entry = Tuple[str, str, Any, int, int]
# Index in the listing, checksum of a file of that size which is there, size and checksum of a part which is there.
Want = Tuple[int, Optional[str], int, Optional[str]]
# Index, offset, length, and on a file's last piece its ending: checksum (or SAME or DROPPED), time, mode.
Piece = Tuple[int, int, int, Optional[Tuple[str, int, int]]]


class Source(NamedTuple):
    """The sender first says what the source is."""

    path: str
    real: str  # With links followed.
    is_folder: bool
    identity: List[int]


class Destination(NamedTuple):
    """The receiver first says what the destination is."""

    path: str
    is_folder: bool
    is_marked: Optional[bool]  # Whether a copy made this very folder. None where the file system cannot tell.


class Arrival(NamedTuple):
    """The client tells the receiver where the source lands."""

    name: str  # Its name within the destination, or "" if it becomes the destination.
    merges: bool  # Whether the contents of a folder go into the destination.
    marks: bool  # Whether to mark a new folder as made by a copy.


class Ready(NamedTuple):
    """The other end may go on, or after the last message, exit."""


class Total(NamedTuple):
    """This is the size of all the source's files, in bytes."""

    size: int


class Listing(NamedTuple):
    """A listing is a batch of the source's entries, depth first."""

    entries: List[Entry]


class Wanted(NamedTuple):
    """These are the files of a listing that are not known to be at the destination."""

    wants: List[Want]
    missed: List[Tuple[str, str]]  # Each is a name, and why it is left out.


class Contents(NamedTuple):
    """This message carries pieces of files. `data` is their bytes, one after another."""

    pieces: List[Piece]
    data: bytes
    done: int  # The bytes that have been sent so far, or need not be.


class Missed(NamedTuple):
    """The sender has left out these names, each for the reason beside it."""

    missed: List[Tuple[str, str]]


class End(NamedTuple):
    """The sender has nothing more."""


class Copied(NamedTuple):
    """The receiver ends with the numbers of files that it copied and skipped, and those that it missed."""

    copied: int
    skipped: int
    missed: List[Tuple[str, str]]


def checksum(fd: int, length: int) -> "hashlib._Hash":
    """Return the SHA-256 of a file's first `length` bytes."""
    digest, offset = hashlib.sha256(), 0
    while offset < length:
        chunk = os.pread(fd, min(CHUNK_BYTES, length - offset), offset)
        if not chunk:
            break
        digest.update(chunk)
        offset += len(chunk)
    return digest


def identity(path: str) -> List[int]:
    """Return numbers for a file that are the same on two machines only if they share the file."""
    info = os.stat(path)
    return [info.st_ino, info.st_ctime_ns]
