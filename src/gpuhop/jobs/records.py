"""These functions keep the client's records of its jobs, in one file each, since homes are often on NFS."""

import contextlib
import os
from collections.abc import Callable

from ..backends import kinds
from ..config.paths import home
from ..model.spelling import suggestion
from ..model.status import Record, Status
from ..model.target import Target
from ..remote.jobdir.journal import Counts
from ..remote.system import files
from ..remote.system.errors import GpuhopError

_ENDING = ("state", "reason", "counted", "exit_code", "native_id", "seconds", "updated", "cost", "stage")
_LETTERS = "abcdefghjkmnpqrstuvwxyz"  # Without those that look like digits.


def new_id() -> str:
    """Return a random job id.

    It begins with a letter, so that it is not a number, and is a valid name on every scheduler.
    """
    first, *rest = os.urandom(8)
    alphabet = _LETTERS + "23456789"
    return _LETTERS[first % len(_LETTERS)] + "".join(alphabet[byte % len(alphabet)] for byte in rest)


def save(record: Record) -> None:
    os.makedirs(_folder(), exist_ok=True)
    document = {**record._asdict(), "target": record.target._asdict()}
    files.write_atomically(f"{_folder()}/{record.id}.json", files.pack(document))


def remember(status: Status) -> Record:
    """Store the number of tasks and any final status in the job's record, and return the record."""
    ending = None  # A resume undoes one that was stored.
    if status.is_final and not kinds.of(status.record.target).is_local:
        ending = {**{name: getattr(status, name) for name in _ENDING}, "counted": status.counted._asdict()}
    record = status.record._replace(ending=ending, total=max(status.counted.total, status.record.total))
    if record != status.record and exists(record):
        with contextlib.suppress(OSError):
            save(record)
    return record


def recall(record: Record) -> Status:
    """Return the final status that `remember` stored in the record."""
    ending = record.ending or {}
    counted = files.known_fields(Counts, ending["counted"])
    return files.known_fields(Status, {**ending, "counted": counted, "record": record, "is_final": True})


def exists(record: Record) -> bool:
    return os.path.exists(f"{_folder()}/{record.id}.json")


def remove(record: Record) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{_folder()}/{record.id}.json")


def newest_first(warn: Callable[[str], None] = lambda problem: None) -> list[Record]:
    """Return all the records, newest first. A damaged one is skipped with a warning."""
    folder = _folder()
    found = []
    for name in files.list_folder(folder):
        if name.endswith(".json") and not name.startswith("."):
            try:
                found.append(_load(f"{folder}/{name}"))
            except FileNotFoundError:
                continue
            except GpuhopError as error:
                warn(str(error))
    return sorted(found, key=lambda record: record.created, reverse=True)


def find(wanted: str | None) -> Record:
    """Return a record by id, by name (its newest job) or by a unique prefix of an id. None means the newest job."""
    if wanted and wanted.isalnum() and os.path.exists(f"{_folder()}/{wanted}.json"):
        return _load(f"{_folder()}/{wanted}.json")
    known = newest_first()
    if not known:
        raise GpuhopError("there are no jobs yet. Start one with `gpuhop run -- COMMAND`")
    if wanted is None:
        return known[0]
    if named := next((record for record in known if record.name == wanted), None):
        return named
    matches = [record for record in known if wanted and record.id.startswith(wanted)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise GpuhopError(
            f"'{wanted}' fits {len(matches)} jobs: {', '.join(r.id for r in matches[:8])}. Type more of it"
        )
    hint = suggestion(wanted, {word for record in known for word in (record.id, record.name)})
    raise GpuhopError(f"there is no job '{wanted}'.{hint} `gpuhop ls` lists them")


def _folder() -> str:
    return f"{home()}/records"


def _load(path: str) -> Record:
    document = files.read_json(path)
    try:
        return files.known_fields(Record, {**document, "target": files.known_fields(Target, document["target"])})
    except (KeyError, TypeError):
        raise GpuhopError(f"{path} is damaged") from None
