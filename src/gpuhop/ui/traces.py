"""This module prints a summary of a profiled job's traces when the job has ended."""

import glob
import os

from ..jobs import fetch
from ..jobs.handle import JobHandle
from ..model.status import Status
from ..remote.jobdir import paths, profiles
from ..remote.system import formatting
from ..remote.system.errors import GpuhopError
from . import output


def summarise(handle: JobHandle, status: Status, as_json: bool) -> None:
    """Summarise the traces of a job run with --profile; for a sweep, those of the first task that has any.

    An error is only a warning, since nothing here may change how the job ended.
    """
    try:
        if handle.settings(status).profile:
            _summarise(handle, status, as_json)
    except (GpuhopError, OSError) as error:
        output.warn(f"the job's traces cannot be summarised: {error}")


def _summarise(handle: JobHandle, status: Status, as_json: bool) -> None:
    job_id, out = handle.record.id, f"{fetch.default_folder(handle.record)}/{paths.OUT}"
    found = glob.glob(f"[0-9]*/{profiles.FOLDER}/{profiles.FILE.format('*')}", root_dir=out)
    tasks = sorted({path.partition("/")[0] for path in found}, key=lambda task: (len(task), task))
    if not tasks:
        if status.state == "succeeded":
            output.warn(
                f"--profile left no trace. If `gpuhop logs {job_id}` does not say why, then the job did not import "
                "PyTorch, or it replaced PYTHONPATH where it should add to it, as in PYTHONPATH=src:$PYTHONPATH"
            )
        return
    from .trace_tables import summary_lines

    folder = f"{out}/{tasks[0]}/{profiles.FOLDER}"
    lines = summary_lines(folder)
    if handle.record.kind == "sweep":
        output.say(
            f"{len(tasks):,} of {formatting.count(handle.record.total, 'task')} left a trace. Task {tasks[0]}'s:"
        )
    if as_json:
        output.say("\n".join(lines))
    else:
        output.show(lines)
    output.say(f"the traces are in {os.path.relpath(folder)}. To compare: gpuhop trace diff OTHER_JOB {job_id}")
