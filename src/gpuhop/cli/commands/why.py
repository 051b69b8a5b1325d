"""This module defines the command `why`."""

import os
import sys

import click

from ...features.why import log_file
from ...model import parsers
from ...remote.diagnosis import root_cause
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...ui import output
from ...ui.diagnosis import describe
from ..arguments import Parsed, json_option


@click.command()
@click.argument("subject", metavar="[JOB or FILE]", required=False, type=click.Path(readable=False, allow_dash=True))
@click.option("--task", metavar="N", type=Parsed(parsers.whole_number), help="Only this task of a sweep.")
@json_option
def why(subject: str | None, task: int | None, as_json: bool) -> None:
    """Name the first cause of a failure, with the lines that prove it and the fix. - is standard input.

    \b
    Examples:
      gpuhop why
      gpuhop why slurm-4242.out
    """
    is_file = subject == "-" or (subject is not None and os.path.exists(subject) and not os.path.isdir(subject))
    if is_file and task is not None:
        raise click.UsageError("--task goes with a job, not with a file.")
    found = _of_file(subject or "") if is_file else _of_job(subject, task)
    if as_json:
        output.show_json(found)
    else:
        output.show(describe(found))


def _of_file(path: str) -> Json:
    """Diagnose a log file. The advice that needs a job is left out."""
    with open(sys.stdin.fileno() if path == "-" else path, "rb") as file:
        found = root_cause.diagnose(log_file.blocks(file))
    return found.to_json({})


def _of_job(wanted: str | None, task: int | None) -> Json:
    """Diagnose a job, by default the latest, or one of its tasks."""
    from ...features.why import job
    from ...jobs import records
    from ...jobs.handle import JobHandle

    if wanted and ("/" in wanted or os.path.isdir(wanted) or wanted.endswith((".log", ".out", ".err", ".txt", ".gz"))):
        try:
            records.find(wanted)
        except GpuhopError:
            raise GpuhopError(f"{wanted} is neither a file nor a job") from None
    handle = JobHandle(records.find(wanted))
    if task is not None:
        handle.check_task(task)
    return job.as_json(handle, handle.status_or_unknown(), task)
