"""This module defines the files that hold the calls of `gpuhop.map` and their results.

`calls.bin` is a row of entries, then the offset at which each ends, then their number. The first is the pickled
function, the next are the pickled arguments of each call, and the last is JSON. A result is a line with its attempt,
a line of JSON, and a pickle.
"""

import itertools
import os
import struct
from typing import IO, Sequence

from . import paths

RESULT = ".gpuhop-result"
FUNCTION, FIRST_CALL, HEADER = 0, 1, -1
PROTOCOL = 4  # The newest that Python 3.6 reads.
RAISED_EXIT = 3  # Of a call whose result is an exception.
LOADING_VARIABLE = "GPUHOP_LOADING"
_NUMBER = struct.Struct("!Q")


def result(task: int) -> str:
    """Return the path of a task's result file, relative to the job folder."""
    return f"{paths.OUT}/{task}/{RESULT}"


def write_index(file: IO[bytes], ends: Sequence[int]) -> None:
    """Write the end of `calls.bin`, given the offset at which each entry ends."""
    file.writelines(map(_NUMBER.pack, itertools.chain([0], ends, [len(ends)])))


def read_entry(file: IO[bytes], number: int) -> bytes:
    """Return one entry of `calls.bin`. A negative number counts from the end."""
    file.seek(-_NUMBER.size, os.SEEK_END)
    (count,) = _NUMBER.unpack(file.read(_NUMBER.size))
    file.seek(-_NUMBER.size * (count + 2 - number % count), os.SEEK_END)
    start, end = struct.unpack("!QQ", file.read(2 * _NUMBER.size))
    file.seek(start)
    return file.read(end - start)
