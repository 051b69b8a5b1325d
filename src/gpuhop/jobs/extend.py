"""`extend` adds tasks to a sweep, and submits it again if it has ended."""

from ..model.log import log
from ..model.options import OPTIONS, Options, check_capabilities
from ..model.status import ACTIVE_STATES, Status
from ..remote.jobdir.changes import Change
from ..remote.system import files, formatting
from ..remote.system.errors import GpuhopError
from . import changing, launch
from .create import added_tasks, resume
from .handle import JobHandle
from .plan import PlannedStage, Warn
from .submit import Confirm


def extend(handle: JobHandle, flags: Options, confirm: Confirm, warn: Warn) -> int:
    """Add the tasks that the flags describe, and return how many were new. Other flags are as for `resume`."""
    status = changing.status_for_change(handle, "extend")
    job, job_id = handle.job, handle.record.id
    if job.takes_calls:
        raise GpuhopError(f"job {job_id} is an `Executor`'s, which takes tasks only from its `submit`")
    if job.script or job.tasks.get("is_map"):
        raise GpuhopError(f"job {job_id} is {'an array' if job.script else 'a `map`'}, which cannot be extended")
    request = added_tasks.read_request(job.tasks, handle.tasks, flags, warn)
    flags = {name: value for name, value in flags.items() if "resume" in OPTIONS[name].commands}
    while True:
        total = status.tasks.total
        added = added_tasks.find(job.tasks, handle.tasks, total, request)
        search = added.search.to_json() if added.search else None
        change = Change(len(handle.progress.changes) + 1, total + len(added.rows), len(added.rows), search=search)
        if not added.rows:
            if search:  # So that the next call draws other samples.
                changing.store(handle, change)
            log.info(f"job {job_id} has all of those tasks already")
            if status.needs_submit:  # The command that added them was cut short.
                handle.advance()
            return 0
        planned = _plan(handle, status, flags, change, warn)
        if planned:
            confirm(planned, flags.get("yes", False))
        if changing.store(handle, change, b"".join(map(files.dumps, added.rows))):
            break
        status = changing.status_for_change(handle, "extend")
    log.info(_describe(job_id, change, added.skipped))
    if planned:
        if status.tasks.pending:
            log.info(f"its {formatting.count(status.tasks.pending, 'unfinished task')} will run too")
        _submit(handle, status, planned, flags)
    else:
        _warn_of_stopped_shards(changing.await_runners(handle, change.number), change, warn)
    return change.added


def _plan(handle: JobHandle, status: Status, flags: Options, change: Change, warn: Warn) -> list[PlannedStage]:
    """Plan the submission that a sweep needs if it has ended, before anything is stored."""
    if status.has_ended:
        if unfit := [name for name in flags if "sweep" not in OPTIONS[name].commands]:
            raise GpuhopError(f"--{unfit[0]} is not an option of `sweep`, which started job {handle.record.id}")
        check_capabilities(flags, handle.backend.kind.capabilities, handle.record.target.name)
        return resume.plan_submission(handle, status, flags, False, warn, added=change.added_tasks)
    if settings := [name for name in flags if name not in resume.NOT_SETTINGS]:
        raise GpuhopError(f"job {handle.record.id} is {status.state}, so --{settings[0]} cannot be changed now")
    return []


def _submit(handle: JobHandle, before: Status, planned: list[PlannedStage], flags: Options) -> None:
    try:
        resume.submit_resume(handle, planned, flags, force=False)
    except launch.SubmissionUnconfirmed:
        raise
    except GpuhopError as error:
        if handle.status().submission == before.submission:  # Otherwise a command that follows the job was quicker.
            raise GpuhopError(f"{error}\nThe tasks are added. To run them: gpuhop resume {handle.record.id}") from None


def _describe(job_id: str, change: Change, skipped: int) -> str:
    (numbers,) = formatting.ranges(change.added_tasks)
    text = f"added {formatting.count(change.added, 'task')} to job {job_id} ({numbers})"
    return f"{text}, and skipped {skipped:,} that it has" if skipped else text


def _warn_of_stopped_shards(status: Status, change: Change, warn: Warn) -> None:
    """Warn if some of the new tasks fall to a shard that was stopped, and so will not run by themselves."""
    shards = {task % len(status.shards) for task in change.added_tasks}
    if any(status.shards[shard] not in (*ACTIVE_STATES, "succeeded", "failed") for shard in shards):
        warn(f"some of them fall to a job that has been stopped. Once all have ended: gpuhop resume {status.record.id}")
