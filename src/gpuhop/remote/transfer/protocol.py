"""What the two ends of a copy share.

The client stands between `sending.send` and `receiving.receive`, and passes their messages on:

    {"offer": [Entry]}                   a batch of the source, depth first. The one round trip
    {"wants": [Want]}                    the answer: the files of that batch that are not known to be there
    {"pieces": [Piece], "data": bytes}   their contents, in order; many small files to a message
    {"end": true}                        answered with the counts
"""

import hashlib
import os
import re
from typing import Any, List, Optional, Tuple

FILE, LINK, FOLDER, END_OF_FOLDER = "f", "l", "d", "e"
SAME, DROPPED = "same", "dropped"
CHUNK_BYTES = 256 << 10
PART = re.compile(r"\.gpuhop-([0-9a-f]{16})-[0-9a-f]{8}\.part\Z")

# Kind, name, size (of a link, where it leads), time in ns, mode. A name is "" for the top, and otherwise "/a/b".
Entry = Tuple[str, str, Any, int, int]
# Index in the offer, checksum of a file of that size which is there, size and checksum of a part which is there.
Want = Tuple[int, Optional[str], int, Optional[str]]
# Index, offset, length, and on a file's last piece its ending: checksum (or SAME or DROPPED), time, mode.
Piece = Tuple[int, int, int, Optional[Tuple[str, int, int]]]


def checksum(fd: int, length: int) -> "hashlib._Hash":
    """Of a file's first bytes."""
    digest, offset = hashlib.sha256(), 0
    while offset < length:
        chunk = os.pread(fd, min(CHUNK_BYTES, length - offset), offset)
        if not chunk:
            break
        digest.update(chunk)
        offset += len(chunk)
    return digest


def identity(path: str) -> List[int]:
    """The same on two machines only if they share the file."""
    info = os.stat(path)
    return [info.st_ino, info.st_ctime_ns]
