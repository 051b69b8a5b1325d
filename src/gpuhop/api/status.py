"""These are the public types that say how a job is going, and that it has failed."""

import dataclasses
from typing import Any

from ..jobs import stages
from ..jobs.handle import Finished, JobHandle
from ..jobs.logs import last_lines
from ..model.status import Status as _Status
from ..remote.jobdir import paths
from ..remote.system.errors import GpuhopError


@dataclasses.dataclass(frozen=True)
class Status:
    """A `Status` is a job's state at one moment, with the main fields that `gpuhop status --json` prints."""

    id: str
    name: str
    target: str
    state: str
    reason: str | None
    exit_code: int | None
    native_id: str | None
    tasks: dict[str, int]
    seconds: float | None
    cost: float | None

    @classmethod
    def _of(cls, status: _Status) -> "Status":
        known = status.to_json()
        return cls(**{field.name: known[field.name] for field in dataclasses.fields(cls)})


class JobFailed(GpuhopError):
    """A job has ended without success, or its kept files did not arrive. `status` says how.

    `Job.wait(check=True)` raises it, and so do `map` and an `Executor` whose job ends before a call does.
    """

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> Any:
        return JobFailed, (str(self), self.status)


def failure(handle: JobHandle, status: _Status) -> JobFailed:
    """Return the error that describes a job which ended without success."""
    from ..ui import summary

    if status.stage == stages.PYTHON and status.exit_code:  # Resuming would not help.
        stage = handle.stages[status.stage]
        (log_tail,) = last_lines(stage.store, [paths.task_log(0, 0)], 3)
        return JobFailed(
            "\n".join([f"job {handle.record.id} was refused before it took a GPU:", *log_tail]), Status._of(status)
        )
    return JobFailed(summary.ending(handle, status, with_stage_log=True), Status._of(status))


def error_of(handle: JobHandle, finished: Finished) -> JobFailed | None:
    """Return the error for a job on which the command would exit with another code than 0."""
    status = finished.status
    if not finished.exit_code:
        return None
    if status.state != "succeeded":
        return failure(handle, status)
    job_id = status.record.id
    message = f"job {job_id} succeeded, but its kept files were not all downloaded. To try again: gpuhop fetch {job_id}"
    return JobFailed(message, Status._of(status))
