"""These records describe a job that `gpuhop sbatch` has made of a batch script."""

from typing import List, NamedTuple, Optional

from ..system.files import known_fields
from .spec import Job
from .tasks import axis_size, axis_value

INDEX = "index"  # The parameter that holds an element's SLURM_ARRAY_TASK_ID.


class BatchScript(NamedTuple):
    """This is the content of `Job.script`. The directives are among the settings, since `resume` may add some."""

    name: str  # For SLURM_JOB_NAME.
    submit_folder: str  # For SLURM_SUBMIT_DIR. Like `Job.workdir`, it may be relative to the snapshot.
    has_own_allocation: bool  # Whether the script, or each element, is a Slurm job, and not one of gpuhop's tasks.
    clears_environment: bool = False  # Whether --export keeps the client's variables from it.


def script_of(job: Job) -> Optional[BatchScript]:
    return known_fields(BatchScript, job.script) if job.script else None


def has_own_allocation(job: Job) -> bool:
    return bool(job.script and job.script["has_own_allocation"])


def array_indices(job: Job) -> List[int]:
    """Return the index of each task, if the job is a script's array, and otherwise none."""
    if not (job.script and job.kind == "sweep"):
        return []
    values = job.tasks["axes"][0]["values"]
    if all(isinstance(value, str) for value in values):
        return list(map(int, values))
    return [int(axis_value(values, position)) for position in range(axis_size(values))]


def native_indices(job: Job) -> List[int]:
    """Return the index of each shard, if the job is an array at Slurm, and otherwise none."""
    return array_indices(job) if has_own_allocation(job) else []
