"""This module defines the files that hold the calls of a `map` or an `Executor`, and their results.

`calls.bin` only grows. It begins with its committed size, beyond which nobody reads, and goes on with records. A
record is a header, pickled data, and JSON fields. The fields of a call name its pickles as extents of the file, so
that bytes which calls share are stored once.

Each slot appends results to a file of its own. A result is a line with its attempt, a line of JSON, and a pickle.
"""

import os
import struct
from typing import Iterator, NamedTuple, Optional, Sequence

from ..system import files
from ..system.files import Json
from . import paths
from .spec import Job

CALL, PARAMETERS, WITHDRAWAL, HEARTBEAT, CLOSE, DATA = range(1, 7)  # The kinds of records.
RESULT_SUFFIX = ".gpuhop-result"
PROTOCOL = 4  # The newest that Python 3.6 reads.
RAISED_EXIT = 3  # Of a call whose result is an exception.
INITIALIZER_EXIT = 4  # Of a call whose result is the exception of its worker's initializer.
LOADING_VARIABLE = "GPUHOP_LOADING"
CALL_VARIABLE = "GPUHOP_CALL"  # An `Assignment`, as a JSON list.
WORKER_VARIABLE = "GPUHOP_WORKER"  # It marks the processes of one worker.
BEGUN = 255  # The byte that a worker sends as it takes up a call. At the call's end it sends its exit code.
HEADER = struct.Struct("!BQI")  # A record's kind, the size of its data, and the size of its fields.
_COMMITTED = struct.Struct("!Q")
FIRST_RECORD = _COMMITTED.size

Extents = Sequence[Sequence[int]]  # Pairs of an offset and a size.


class CallSettings(NamedTuple):
    """These settings hold for all the calls of a job. They are stored as `calls` among its `tasks`."""

    python: str  # The client's version.
    root: str  # The client's project.
    per_worker: Optional[int]  # How many calls a process makes, if there is a limit.
    initializer: Optional[Json] = None  # The fields of the call that each process makes first.
    uses_client_python: bool = False
    holds_code: bool = False  # Whether a function or a class is stored with its code.
    client: Optional[Json] = None  # The process that goes on adding calls, if one does.
    silence_seconds: float = 0.0  # After this long without a record, that process counts as gone.


class Assignment(NamedTuple):
    """An assignment tells a worker where its call is, and where the result goes."""

    offset: int
    results: str  # A path in the job folder.
    is_last: bool


class Record(NamedTuple):
    """This is one record of `calls.bin`. The fields of a call are left for its worker to read."""

    kind: int
    offset: int
    end: int
    fields: Json


def settings_of(job: Job) -> Optional[CallSettings]:
    """Return the settings of a job's calls. Other jobs have none, nor has a `map` of the first release."""
    return files.known_fields(CallSettings, job.tasks["calls"]) if "calls" in job.tasks else None


def holds_code(job: Job) -> bool:
    """Tell whether the job's calls hold code, which no later edit of its source reaches."""
    settings = settings_of(job)
    return bool(settings and settings.holds_code)


def first_release_result(task: int) -> str:
    """Return the file of its own in which the first release stored a call's result."""
    return f"{paths.OUT}/{task}/{RESULT_SUFFIX}"


def results_file(start: str, node: int, slot: int) -> str:
    return f"{paths.RESULTS}/{start}.{node}.{slot}{RESULT_SUFFIX}"


def committed_size(fd: int) -> int:
    """Return how much of `calls.bin` may be read. A copy that was taken while it grew may be shorter than it says."""
    size: int = _COMMITTED.unpack(os.pread(fd, _COMMITTED.size, 0))[0]
    return min(size, os.fstat(fd).st_size)


def commit(fd: int, size: int) -> None:
    """Let readers see that much of `calls.bin`, also on other hosts."""
    files.publish(fd)
    os.pwrite(fd, _COMMITTED.pack(size), 0)
    files.publish(fd)


def read_records(folder: str, offset: int = FIRST_RECORD) -> Iterator[Record]:
    """Yield the whole records from that offset on."""
    with open(f"{folder}/{paths.CALLS}", "rb") as file:
        size = committed_size(file.fileno())
        while offset + HEADER.size <= size:
            file.seek(offset)
            kind, data_size, fields_size = HEADER.unpack(file.read(HEADER.size))
            end = offset + HEADER.size + data_size + fields_size
            if end > size:
                return
            fields = read_fields(file.fileno(), offset) if kind in (PARAMETERS, WITHDRAWAL) else {}
            yield Record(kind, offset, end, fields)
            offset = end


def read_fields(fd: int, offset: int) -> Json:
    """Return the fields of the record at that offset."""
    _, data_size, fields_size = HEADER.unpack(os.pread(fd, HEADER.size, offset))
    fields: Json = files.loads(os.pread(fd, fields_size, offset + HEADER.size + data_size))
    return fields


def count(folder: str) -> int:
    """Return the number of calls in `calls.bin`."""
    return sum(record.kind == CALL for record in read_records(folder))
