"""These endpoints run `runai` on the machine that holds the job folder.

Run:ai is not a `Scheduler`, since it takes no script and gives no exit codes, but it submits by the same routine.
`backends/runai/` builds the commands.
"""

import os
import re
import time
from typing import Dict, List, NamedTuple, Optional, Sequence

from ..jobdir import paths, secrets, shard_state, starts
from ..jobdir.pod_spec import PodSpec
from ..jobdir.shard_state import JobState, Liveness, ShardState
from ..jobdir.spec import Submission, read_job
from ..system import files, login, wire
from ..system.backoff import Backoff, retry
from ..system.commands import NOT_FOUND, Completed
from ..system.errors import GpuhopError, Unconfirmed
from .submit import submit_shards, submitted_id

_TIMEOUT_SECONDS = 120.0
_LISTED_WITHIN_SECONDS = 15.0
_LOOKUPS = 3
_LOGGED_OUT = re.compile(
    r"not authenticated|not logged in|Authentication failed|token (has |is )?expired|runai login|Unauthorized", re.I
)
_MISSING = re.compile(r"workload not found|(job|workload|training|workspace)\b.*(not found|not exist)", re.I)
_REFUSAL = re.compile(r"unknown (flag|shorthand)|invalid|not found|missing|permission|forbidden|must |not exist", re.I)
# What a proxy or a broken connection says may hold those words too, as in "invalid character '<'".
_NO_ANSWER = re.compile(r"invalid character|timeout|timed out|deadline|\bEOF\b|connection|gateway|\b50[0-4]\b", re.I)


class Failed(GpuhopError):
    """`runai` has exited with an error."""


class LoggedOut(Failed):
    """The user must log in again."""


class NoSuchWorkload(Failed):
    """Run:ai has no workload of that name and kind."""


class Workload(NamedTuple):
    """This is what Run:ai says about a workload. The fields are the keys of the file that it is saved in."""

    phase: str  # In lower case.
    detail: str = ""
    said: str = ""  # The last line of its log.
    is_oom: bool = False
    may_recover: bool = False  # Whether its image may yet be pulled, though that has failed so far.


class WorkloadRequest(NamedTuple):
    """This is all that is needed to submit one shard."""

    spec: PodSpec
    script: str  # What the pod runs.
    submit_arguments: Sequence[str]
    describe_arguments: Sequence[str]


class RunaiShard(NamedTuple):
    """This is what the job folder says about one shard and its workload."""

    state: ShardState
    saved: Optional[Workload]  # How its workload ended, once a client has seen that.
    is_new: bool  # It was submitted so lately that Run:ai may not list it yet.
    failing_seconds: Optional[float] = None  # For how long its image has been seen failing to be pulled.
    is_shell: bool = False


class RunaiJob(NamedTuple):
    """This is a job's state by its folder, together with what that says about each shard's workload."""

    state: JobState
    shards: List[RunaiShard]


@wire.endpoint
def run(arguments: Sequence[str]) -> Completed:
    """Run `runai`, whatever its exit code."""
    done = login.run(["runai", *arguments], _TIMEOUT_SECONDS)
    if done.code == NOT_FOUND:
        raise GpuhopError(done.output)
    return done


@wire.endpoint
def output_of(arguments: Sequence[str], host: Optional[str]) -> str:
    """Run `runai`, and return what it printed. `host` is what the user calls this machine, if it is not theirs."""
    done = run(arguments)
    if not done.code:
        return done.output
    if _LOGGED_OUT.search(done.output):
        where = f" on {host}" if host else ""
        raise LoggedOut(f"your Run:ai login is missing or has expired. Run `runai login`{where}")
    error_class = NoSuchWorkload if _MISSING.search(done.output) else Failed
    raise error_class(f"runai says: {done.output[-1500:]}")


@wire.endpoint
def submit(
    folder: str,
    submission: Submission,
    requests: List[WorkloadRequest],
    secret_values: Dict[str, str],
    token: str,
    host: Optional[str],
) -> None:
    """Submit a workload for each shard, at most once."""
    by_shard = {request.spec.shard: request for request in requests}

    def find(shard: int) -> Optional[str]:
        return by_shard[shard].spec.name if _exists(by_shard[shard], host) else None

    submit_shards(
        folder, submission, list(by_shard), secret_values, token, lambda shard: _submit_one(by_shard[shard], host), find
    )


@wire.endpoint
def states(folders: List[str]) -> List[RunaiJob]:
    return [RunaiJob(job, [_read_shard(shard) for shard in job.shards]) for job in shard_state.job_states(folders)]


@wire.endpoint
def mark_pull_failure(folder: str, submission: int, shard: int, is_failing: bool) -> None:
    """Record that a shard's image has begun to fail to be pulled, or no longer does."""
    path = f"{folder}/{paths.pull_failure(submission, shard)}"
    if is_failing:
        files.write_atomically(path, files.pack({"since": time.time()}))
    elif os.path.exists(path):
        os.unlink(path)


@wire.endpoint
def save_ending(folder: str, submission: int, shard: int, workload: Workload) -> None:
    """Save how a shard's workload ended, and remove its secrets."""
    files.write_atomically(f"{folder}/{paths.native_state(submission, shard)}", files.pack(workload._asdict()))
    secrets.remove(folder, submission, shard)


def _submit_one(request: WorkloadRequest, host: Optional[str]) -> str:
    """Write the pod's spec and script, submit its workload, and return the workload's name."""
    spec = request.spec
    path = f"{spec.folder}/{paths.pod_spec(spec.submission, spec.shard)}"
    files.write_atomically(path, files.pack(spec._asdict()))
    files.write_atomically(f"{path}.sh", os.fsencode(request.script))
    try:
        output_of(request.submit_arguments, host)
    except LoggedOut as error:
        raise GpuhopError(f"Run:ai refused the job: {error}") from None
    except Failed as error:
        reads_as_refusal = _REFUSAL.search(str(error)) and not _NO_ANSWER.search(str(error))
        if reads_as_refusal and _is_certainly_absent(request, host):
            raise GpuhopError(f"Run:ai refused the job: {error}") from None
        raise Unconfirmed(str(error)) from None
    return spec.name


def _is_certainly_absent(request: WorkloadRequest, host: Optional[str]) -> bool:
    """Tell whether Run:ai says that it has no such workload, and still does a moment later."""
    answers = []

    def exists() -> Optional[bool]:
        answers.append(_exists(request, host))
        return answers[-1]

    return not retry(exists, _LOOKUPS, Backoff(1.0, 2.0, factor=2)) and False in answers


def _exists(request: WorkloadRequest, host: Optional[str]) -> Optional[bool]:
    """Tell whether Run:ai has the workload. Return None if it does not say."""
    try:
        return True if "{" in output_of(request.describe_arguments, host) else None
    except NoSuchWorkload:
        return False
    except Failed:
        return None


def _read_shard(shard: ShardState) -> RunaiShard:
    saved = starts.read_optional(f"{shard.folder}/{paths.native_state(shard.submission, shard.shard)}")
    if submitted_id(shard.folder, shard.submission, shard.shard) is None:
        is_new = shard.runner is Liveness.ALIVE
    else:
        is_new = time.time() - shard_state.submitted_at(shard) < _LISTED_WITHIN_SECONDS
    if saved:
        return RunaiShard(shard, files.known_fields(Workload, saved), is_new)
    failure = starts.read_optional(f"{shard.folder}/{paths.pull_failure(shard.submission, shard.shard)}")
    seconds = time.time() - failure["since"] if failure else None
    return RunaiShard(shard, None, is_new, seconds, read_job(shard.folder).keeps_edits)
