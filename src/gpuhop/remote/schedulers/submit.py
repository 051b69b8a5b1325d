"""This routine submits each shard of a job to a scheduler at most once."""

import contextlib
import os
from typing import Callable, Dict, Optional, Sequence

from ..jobdir import dependencies, paths, secrets, submissions
from ..jobdir.shard_state import ShardState
from ..jobdir.spec import Submission
from ..system import files
from ..system.backoff import Backoff, retry
from ..system.errors import GpuhopError, Unconfirmed

_LOOKUPS = 3  # A busy scheduler may still be working on a request that it has not answered.


def submit_shards(
    folder: str,
    submission: Submission,
    shards: Sequence[int],
    secret_values: Dict[str, str],
    token: str,
    submit: Callable[[int], str],
    find: Callable[[int], Optional[str]],
) -> None:
    """Claim the submission, and submit its shards. It is safe to call again with the same token.

    `submit` returns a shard's id. After it has raised Unconfirmed, `find` looks for that id by the shard's name.
    Raise Unconfirmed if some of the job may be queued. After any other error, nothing is.
    """
    number = submission.number
    if not submissions.claim(folder, submission, token):
        if not all(submitted_id(folder, number, shard) or _find_soon(find, shard) for shard in shards):
            raise Unconfirmed(submissions.DROPPED)
        return
    for accepted, shard in enumerate(shards):
        if os.path.exists(f"{folder}/{paths.cancellation(number)}"):  # This call outlives a client's Ctrl-C.
            return
        try:
            secrets.store(folder, number, shard, secret_values)
            native_id = _submit_or_find(submit, find, shard)
        except Unconfirmed:
            raise
        except (GpuhopError, OSError) as error:
            if accepted:
                rest = f"It took the first {accepted} of the {len(shards)} jobs; `resume` will submit the rest"
                raise Unconfirmed(f"{error}\n{rest}") from None
            submissions.withdraw(folder, number)
            raise
        with contextlib.suppress(OSError):  # It can be found by name.
            files.write_atomically(f"{folder}/{paths.native_id(number, shard)}", native_id.encode(), sync=False)


def refuse_to_start(folder: str, submission: Submission, token: str, reason: str) -> None:
    """Claim a submission that can never start, and record why. The scheduler is not asked."""
    submissions.claim(folder, submission, token)
    dependencies.block(folder, submission.number, reason)


def submitted_id(folder: str, number: int, shard: int) -> Optional[str]:
    """Return the id that the scheduler gave a shard, if its answer arrived."""
    try:
        return files.read_bytes(f"{folder}/{paths.native_id(number, shard)}").decode()
    except FileNotFoundError:
        return None


def id_of(shard: ShardState) -> Optional[str]:
    """Return the id of a shard's newest submission, which may be that of an array's element."""
    found = submitted_id(shard.folder, shard.submission, shard.submitted_as)
    return paths.element_name(found, shard.element) if found and shard.element is not None else found


def _submit_or_find(submit: Callable[[int], str], find: Callable[[int], Optional[str]], shard: int) -> str:
    try:
        return submit(shard)
    except Unconfirmed:
        found = _find_soon(find, shard)
        if found is None:
            raise
        return found


def _find_soon(find: Callable[[int], Optional[str]], shard: int) -> Optional[str]:
    """Look a few times for a shard's id. Give up at an error, since each can take a whole timeout."""
    try:
        return retry(lambda: find(shard), _LOOKUPS, Backoff(1.0, 2.0, factor=2))
    except GpuhopError:
        return None
