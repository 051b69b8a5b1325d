"""These files make sure that a job's end is announced once, by a runner or else by a client.

The request is a private file, which lasts until all has been done. Each attempt is a numbered file, which only one
process can create.
"""

import contextlib
import os
import time
from typing import List, NamedTuple, Optional

from ..system import files, processes, wire
from ..system.files import Json
from . import paths, starts

REQUEST_VARIABLE = "GPUHOP_NOTIFY"  # Carries the request to a pod, through the service's secret store.

_ATTEMPT_SECONDS = 180.0  # After this, an attempt on another host is taken for dead.
_RETRY_SECONDS = 86400.0
_PAUSE_PER_SECOND_SPENT = 60  # So that an address which times out does not slow down every command.


class Request(NamedTuple):
    """A request says what to do when the job ends."""

    token: str  # Tells it from the request of an earlier submission.
    address: Optional[str]
    on_end: Optional[str]
    target: str  # The name that the client has for it.
    first_submission: int  # The end of an earlier one is not announced.
    rate: float = 0.0  # Dollars an hour.
    spent: float = 0.0  # By earlier submissions.


class Attempt(NamedTuple):
    """An attempt is one process's turn. It carries on from the one before it."""

    number: int
    by: Json  # The identity of the process.
    is_by_runner: bool
    began: float
    first_began: float  # That of the first attempt.
    ended: Optional[float] = None
    is_sent: bool = False
    error: Optional[str] = None  # Why the message was not sent, or why that is not certain.
    is_given_up: bool = False
    has_run_on_end: bool = False  # It is set beforehand, so that the command never runs twice.
    on_end_error: Optional[str] = None


class Turn(NamedTuple):
    """A turn is the right to act on a request."""

    request: Request
    attempt: Attempt


@wire.endpoint
def store_request(folder: str, request: Optional[Request]) -> None:
    """Store a request in place of any earlier one. With None, just remove that."""
    if request:
        files.write_atomically(f"{folder}/{paths.NOTIFY}", files.pack(request._asdict()), mode=0o600)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{folder}/{paths.NOTIFY}")


@wire.endpoint
def read_request(folder: str) -> Optional[Request]:
    document = starts.read_optional(f"{folder}/{paths.NOTIFY}")
    return files.known_fields(Request, document) if document else None


def is_due(folder: str) -> bool:
    """Tell whether there is a request that nobody has finished an attempt at."""
    request = read_request(folder)
    return request is not None and not any(each.ended for each in _attempts(folder, request.token))


@wire.endpoint
def is_being_handled(folder: str) -> bool:
    """Tell whether a process that is known to be alive is acting on the request, or is about to."""
    request = read_request(folder)
    if request is None:
        return False
    last = _attempts(folder, request.token)[-1:]
    if last:
        return not last[0].ended and bool(processes.is_alive(last[0].by))
    return any(starts.runner_is_alive(folder, name) for name in paths.newest_starts(starts.list_starts(folder)))


@wire.endpoint
def take_turn_as_client(folder: str, submission: int) -> Optional[Turn]:
    """Return a turn for a client that has seen that submission end, unless there is nothing for it to do now."""
    request = read_request(folder)
    if request is None or submission < request.first_submission or is_being_handled(folder):
        return None
    last = _attempts(folder, request.token)[-1:]
    if last and last[0].ended and _is_done(request, last[0]):  # A pod has done it, with a request of its own.
        store_request(folder, None)
        return None
    return take_turn(folder, request, False) if not last or _may_follow(last[0]) else None


def take_turn(folder: str, request: Request, is_by_runner: bool) -> Optional[Turn]:
    """Create the next attempt, and return None if another process was quicker. A runner makes only the first."""
    now, earlier = time.time(), _attempts(folder, request.token)
    attempt = Attempt(1, processes.identity(), is_by_runner, now, now)
    if earlier and not is_by_runner:
        attempt = earlier[-1]._replace(number=earlier[-1].number + 1, by=attempt.by, is_by_runner=False, began=now)
    turn = Turn(request, attempt._replace(ended=None, on_end_error=None))
    try:
        _write(folder, turn, exclusive=True)
    except FileExistsError:
        return None
    return turn


@wire.endpoint
def record(folder: str, turn: Turn) -> None:
    """Save how an attempt is going. If it has ended with nothing left to do, remove the request."""
    _write(folder, turn, exclusive=False)
    stored = read_request(folder)
    if turn.attempt.ended and _is_done(turn.request, turn.attempt) and stored and stored.token == turn.request.token:
        store_request(folder, None)


@wire.endpoint
def last_attempt(folder: str) -> Optional[Attempt]:
    """Return the newest attempt at any request."""
    return max(_attempts(folder, ""), key=lambda attempt: attempt.began, default=None)


def _is_done(request: Request, attempt: Attempt) -> bool:
    return (attempt.is_sent or attempt.is_given_up or not request.address) and (
        attempt.has_run_on_end or not request.on_end
    )


def _may_follow(last: Attempt) -> bool:
    """Tell whether a client may make another attempt. It has seen the job end, so no runner is left."""
    now = time.time()
    if last.is_by_runner:
        return True
    if last.ended is None:
        return processes.is_alive(last.by) is False or now > last.began + _ATTEMPT_SECONDS
    pause = (last.ended - last.began) * _PAUSE_PER_SECOND_SPENT if last.ended - last.began > 2 else 0
    return now >= last.ended + pause and (now < last.first_began + _RETRY_SECONDS or last.number < 10)


def _attempts(folder: str, token: str) -> List[Attempt]:
    """Return the attempts at the request with that token, in order."""
    names = (f"{paths.SUBMISSIONS}/{name}" for name in files.list_folder(f"{folder}/{paths.SUBMISSIONS}"))
    wanted = (name for name in names if name.startswith(paths.NOTIFY_ATTEMPTS + token))
    documents = filter(None, (starts.read_optional(f"{folder}/{name}") for name in wanted))
    return sorted((files.known_fields(Attempt, each) for each in documents), key=lambda attempt: attempt.number)


def _write(folder: str, turn: Turn, exclusive: bool) -> None:
    path = f"{folder}/{paths.notify_attempt(turn.request.token, turn.attempt.number)}"
    files.write_atomically(path, files.pack(turn.attempt._asdict()), exclusive=exclusive)
