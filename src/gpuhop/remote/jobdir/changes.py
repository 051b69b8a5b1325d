"""A change adds tasks to a sweep or cancels some. A client writes it, and each shard's runner takes it up.

Changes are numbered from 1. The file of each has a header line, and then a row for each task that it adds.
"""

import os
from typing import List, NamedTuple, Optional, Sequence

from ..system import files, wire
from ..system.files import Json
from . import calls, paths
from .spec import Job


class Change(NamedTuple):
    """This is the header of a change."""

    number: int
    total: int  # The number of the job's tasks, with those that this adds.
    added: int = 0
    cancelled: Sequence[int] = ()
    search: Optional[Json] = None  # The job's `Search` from here on, if this draws samples.
    token: str = ""  # It tells this request from another command's.

    @property
    def added_tasks(self) -> range:
        return range(self.total - self.added, self.total)


def count(names: Sequence[str]) -> int:
    """Return how many changes there are, given the names in `submissions/`."""
    present, number = set(names), 0
    while os.path.basename(paths.change(number + 1)) in present:
        number += 1
    return number


@wire.endpoint
def read(folder: str, after: int = 0, up_to: Optional[int] = None) -> List[Change]:
    """Return the changes that follow the one numbered `after`."""
    found: List[Change] = []
    number = after + 1
    while up_to is None or number <= up_to:
        path = f"{folder}/{paths.change(number)}"
        try:
            with open(path, "rb") as file:
                header = file.readline()
        except FileNotFoundError:
            break
        if not header:  # On a file system without hard links, its content is about to arrive.
            break
        found.append(files.known_fields(Change, files.unpack(header, path)))
        number += 1
    return found


def read_new(folder: str, after: int) -> List[Change]:
    """Return the changes that follow, even one that another host has only just written."""
    os.close(os.open(f"{folder}/{paths.SUBMISSIONS}", os.O_RDONLY))  # This makes NFS forget what was missing there.
    return read(folder, after)


def total(folder: str, job: Job) -> int:
    """Return the number of the job's tasks, with those that were added."""
    if job.takes_calls:
        return max(job.total, calls.count(folder))
    return max([job.total, *(change.total for change in read(folder))])


@wire.endpoint
def write(folder: str, change: Change, rows: bytes) -> bool:
    """Store a change. Return False if another command has taken its number. It is safe to repeat."""
    try:
        content = files.pack(change._asdict()) + rows
        files.write_atomically(f"{folder}/{paths.change(change.number)}", content, exclusive=True)
    except FileExistsError:
        return [stored.token for stored in read(folder, change.number - 1, change.number)] == [change.token]
    return True
