"""Claim, withdraw and cancel a job's numbered submissions."""

import contextlib
import os
import time

from ..formats import files, paths
from ..formats.errors import GpuhopError
from ..formats.files import Json
from ..runner import processes, starts

_PATIENCE_SECONDS = 20.0


def claim(folder: str, submission: Json, token: str) -> bool:
    """False if this very request, known by its token, was made before, and has had time to finish."""
    path = f"{folder}/{paths.submission(submission['number'])}"
    try:
        document = dict(submission, submitter=processes.identity(), token=token)
        files.write_atomically(path, files.pack(document), exclusive=True)
    except FileExistsError:
        earlier = starts.read_optional(path) or {}
        if earlier.get("token") == token:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while processes.is_alive(earlier["submitter"]) and time.monotonic() < deadline:
                time.sleep(0.1)
            return False
        job_id = os.path.basename(folder)
        raise GpuhopError(
            f"job {job_id} has just been resumed by another command. Try `gpuhop wait {job_id}`"
        ) from None
    return True


def withdraw(folder: str, number: int) -> None:
    """For a submission that certainly started nothing."""
    names = [name for name in os.listdir(f"{folder}/{paths.SUBMISSIONS}") if name.startswith(f"{number}.")]
    for name in sorted(names, key=lambda name: name.endswith(".json")):
        os.unlink(f"{folder}/{paths.SUBMISSIONS}/{name}")


def mark_cancelled(folder: str, number: int) -> None:
    # An empty file fits on a full disk. If even that fails, a signal still stops the job.
    with contextlib.suppress(OSError):
        open(f"{folder}/{paths.cancellation(number)}", "a").close()
