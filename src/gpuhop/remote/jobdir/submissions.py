"""Claim, withdraw and cancel a job's numbered submissions."""

import contextlib
import os
from typing import Optional

from ..system import files, processes, wire
from ..system.backoff import wait_until
from ..system.errors import GpuhopError
from ..system.files import Json
from . import paths, starts
from .spec import Submission

DROPPED = "the connection dropped while it was being submitted"

_TIMEOUT_SECONDS = 20.0


def claim(folder: str, submission: Submission, token: str) -> bool:
    """Create the submission's file, which only one command can.

    Return False if this very request, known by its token, was made before and has had time to finish.
    """
    path, job_id = f"{folder}/{paths.submission(submission.number)}", os.path.basename(folder)
    try:
        document = dict(submission.to_json(), submitter=processes.identity(), token=token)
        files.write_atomically(path, files.pack(document), exclusive=True)
    except FileExistsError:
        earlier = starts.read_optional(path) or {}
        if earlier.get("token") != token:
            message = f"job {job_id} has just been resumed by another command. Try `gpuhop wait {job_id}`"
            raise GpuhopError(message) from None
        wait_until(lambda: not processes.is_alive(earlier["submitter"]), _TIMEOUT_SECONDS, 0.1)
        return False
    # Whoever cancels marks submission 0 first, and then looks for this claim. So one of the two sees the other.
    if submission.number == 1 and os.path.exists(f"{folder}/{paths.cancellation(0)}"):
        withdraw(folder, 1)
        raise GpuhopError(f"job {job_id} was cancelled by another command before it was submitted")
    return True


@wire.endpoint
def check_is_newest(folder: str, number: Optional[int]) -> None:
    """Raise GpuhopError if the job has a later submission than `number`, unless that is None."""
    if number is not None and os.path.exists(f"{folder}/{paths.submission(number + 1)}"):
        raise GpuhopError("it has just been resumed by another command")


def withdraw(folder: str, number: int) -> None:
    """Remove the files of a submission that has certainly started nothing."""
    names = [name for name in os.listdir(f"{folder}/{paths.SUBMISSIONS}") if name.startswith(f"{number}.")]
    for name in sorted(names, key=lambda name: name.endswith(".json")):
        os.unlink(f"{folder}/{paths.SUBMISSIONS}/{name}")


@wire.endpoint
def mark_cancelled(folder: str, number: int) -> None:
    # An empty file fits on a full disk. If even that fails, a signal still stops the job.
    with contextlib.suppress(OSError):
        open(f"{folder}/{paths.cancellation(number)}", "a").close()


def may_be_alive(who: Optional[Json]) -> bool:
    """Tell whether the process with that identity is alive, or is on another host."""
    return who is not None and processes.is_alive(who) is not False


def is_being_submitted(folder: str, number: int) -> bool:
    """Tell whether the command that claimed a submission may still be alive."""
    return may_be_alive((starts.read_optional(f"{folder}/{paths.submission(number)}") or {}).get("submitter"))


@wire.endpoint
def rewrite_pending(folder: str, submission: Submission) -> None:
    """Replace submission 0, which is never run. It holds the settings of a job or stage that is yet to be submitted."""
    files.write_atomically(
        f"{folder}/{paths.submission(0)}", files.pack(submission._replace(number=0, after=None).to_json())
    )
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{folder}/{paths.cancellation(0)}")
