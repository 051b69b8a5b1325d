"""Claim a start of a shard, and tell whether one is still alive."""

import contextlib
import errno
import fcntl
import os
from typing import List, NamedTuple, Optional, Tuple

from ..system import files, processes
from ..system.errors import GpuhopError
from ..system.files import Json
from . import changes, paths
from .journal import Ledger
from .spec import Job


class Start(NamedTuple):
    """A start is one run of a shard's runner, as the runner that has claimed it sees it."""

    folder: str
    shard: int
    name: str
    submission: int
    former: List[str]
    journal_fd: int
    restarts: int  # How often the scheduler has started this submission before.
    unseen: int = 0  # How many of those starts left nothing in this folder.
    member: int = 0  # Which of a task's pods this is,
    members: int = 1  # and of how many.


def list_starts(folder: str, shard: Optional[int] = None) -> List[str]:
    names = paths.starts_in_order(files.list_folder(f"{folder}/{paths.STARTS}"))
    return [name for name in names if shard is None or paths.parse_start(name)[0] == shard]


def of_submission(folder: str, shard: int, number: int) -> List[str]:
    """Return the shard's starts that belong to that submission."""
    owners = ((name, read_optional(f"{folder}/{paths.owner(name)}")) for name in list_starts(folder, shard))
    return [name for name, owner in owners if owner and owner.get("submission") == number]


def read_optional(path: str) -> Optional[Json]:
    """Read a JSON file. Return None if it is not there yet, or is damaged, as when a power cut left it empty."""
    try:
        return files.read_json(path)
    except files.NewerFormat:
        raise
    except (FileNotFoundError, GpuhopError):
        return None


def has_ended(folder: str, name: str) -> bool:
    return bool((read_optional(f"{folder}/{paths.summary(name)}") or {}).get("ended"))


def outcome(folder: str) -> Optional[str]:
    """Return the state in which a job's newest start ended, None while it runs, or "lost" if it left no result."""
    names = list_starts(folder)
    if not names:
        return "lost"
    is_alive = runner_is_alive(folder, names[-1]) is not False
    summary = read_optional(f"{folder}/{paths.summary(names[-1])}") or {}
    if summary.get("ended"):
        state: str = summary["state"]
        return state
    return None if is_alive else "lost"


def runner_is_alive(folder: str, name: str) -> Optional[bool]:
    """Tell whether a start's runner is alive. Return None if it is on another host."""
    owner = read_optional(f"{folder}/{paths.owner(name)}")
    if owner is None:
        return False
    alive = processes.is_alive(owner)
    if alive is False and owner["boot"] == processes.boot_id():
        return _is_locked(f"{folder}/{paths.journal(name)}")  # It may be in another PID namespace.
    return alive


def replay(folder: str, job: Job, shard: Optional[int], names: List[str]) -> Ledger:
    """Return the ledger of those starts' journals. Tasks that were still running count as interrupted."""
    ledger = Ledger.of(job, shard)
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            ledger.replay(files.read_chunks(f"{folder}/{paths.journal(name)}"))
        ledger.interrupt()
    return ledger


def recover_ledger(start: Start, job: Job) -> Ledger:
    """Return the ledger that a new start begins with, from the journals and the logs of the former starts."""
    ledger = replay(start.folder, job, start.shard, start.former)
    # A log proves an attempt that a damaged journal has forgotten, and must not be written to again.
    if start.former and os.path.isdir(f"{start.folder}/{paths.LOGS}"):
        ledger.grow(changes.total(start.folder, job))
        for entry in os.scandir(f"{start.folder}/{paths.LOGS}"):
            task, attempt = (entry.name.split(".") + [""])[:2]
            if task.isdigit() and attempt.isdigit() and int(task) < ledger.total:
                ledger.attempts[int(task)] = max(ledger.attempts[int(task)], int(attempt) + 1)
    return ledger


def log_tail(log: str, lines: int = 1) -> Optional[str]:
    """Return the last lines of a log, shortened and joined into one, or None if there are none."""
    try:
        all_lines = files.read_bytes(log).strip(b"\0\n").splitlines()
    except OSError:
        return None
    return " / ".join(os.fsdecode(line).strip()[:300] for line in all_lines[-lines:] if line.strip()) or None


def claim(folder: str, shard: int, submission: int, former_is_dead: bool, unseen: int = 0) -> Start:
    """Create the shard's next start for this process, or raise GpuhopError if another runner may have the shard.

    `former_is_dead` confirms that a former start on another host has ended, which cannot be checked from here. `unseen`
    counts the former starts that left nothing in this folder.
    """
    former = list_starts(folder, shard)
    if former and not has_ended(folder, former[-1]):
        alive = runner_is_alive(folder, former[-1])
        if alive or (alive is None and not former_is_dead):
            raise GpuhopError("the job's former start may still be running")
    restarts = len(of_submission(folder, shard, submission))
    if _is_superseded(folder, shard, submission):
        raise GpuhopError("the job has been resumed since this was submitted")
    name = paths.start_name(shard, (paths.parse_start(former[-1])[1] if former else 0) + unseen + 1)
    # Renaming a full folder is as exclusive as mkdir, and leaves no moment in which it has no owner.
    tmp, fd = _tmp_start(folder, submission)
    try:
        os.rename(f"{folder}/{paths.STARTS}/{tmp}", f"{folder}/{paths.STARTS}/{name}")
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            raise GpuhopError("another runner has just started this job") from None
        raise
    return Start(folder, shard, name, submission, former, fd, restarts + unseen, unseen)


def claim_unlisted(folder: str, submission: int, member: int) -> Start:
    """Create a hidden start, which no reader sees, for a task's second and later pods. The first keeps the journal."""
    name, fd = _tmp_start(folder, submission)
    return Start(folder, 0, name, submission, [], fd, 0, member=member)


def _tmp_start(folder: str, submission: int) -> Tuple[str, int]:
    """Create a start under a hidden name, and return that name and the descriptor of its locked journal."""
    tmp = f".{os.urandom(4).hex()}"
    os.makedirs(f"{folder}/{paths.STARTS}/{tmp}")
    owner = dict(processes.identity(), submission=submission)
    files.write_atomically(f"{folder}/{paths.owner(tmp)}", files.pack(owner))
    fd = os.open(f"{folder}/{paths.journal(tmp)}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return tmp, fd


def _is_superseded(folder: str, shard: int, submission: int) -> bool:
    """Tell whether a later submission includes the shard. A scheduler may start a job long after it seemed lost."""
    later = read_optional(f"{folder}/{paths.submission(submission + 1)}")
    if later is None:
        return False
    return shard in (later.get("shards") or [shard]) or _is_superseded(folder, shard, submission + 1)


def _is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
