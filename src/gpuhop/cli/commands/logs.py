"""This module defines the commands `logs` and `wait`."""

import click

from ...jobs import records
from ...jobs.handle import JobHandle
from ...jobs.job_logs import copy_logs
from ...model import parsers
from ...ui import output
from .. import foreground
from ..arguments import Parsed, job_argument, json_option
from ..help import HelpOption


@click.command()
@job_argument()
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job, or the task, ends.")
@click.option("--task", metavar="N", type=Parsed(parsers.whole_number), help="Only this task, unchanged.")
@click.option("--attempt", metavar="N", type=Parsed(parsers.whole_number), help="An earlier attempt, counted from 0.")
@click.option(
    "--node",
    "--rank",
    "member",
    metavar="N",
    type=Parsed(parsers.whole_number),
    help="Only this node or rank of a run.",
)
@click.option(
    "--setup-output",
    "setup",
    cls=HelpOption,
    former_names=["--setup"],
    is_flag=True,
    help="The output of the job's --setup instead.",
)
@click.option(
    "--stage",
    type=click.Choice(["env", "check", "python", "prepare", "smoke"]),
    help="The output of this stage instead.",
)
def logs(
    job: str | None,
    follow: bool,
    task: int | None,
    attempt: int | None,
    member: int | None,
    setup: bool,
    stage: str | None,
) -> None:
    """Print the output of JOB, by default the latest. In a sweep, each line begins with its task's number.

    \b
    Examples:
      gpuhop logs -f
      gpuhop logs train --task 17 --attempt 0
    """
    if (setup and (follow or task is not None or attempt is not None)) or (follow and attempt is not None):
        raise click.UsageError("--setup-output goes only with --node, and --attempt does not go with --follow.")
    copy_logs(
        JobHandle(records.find(job)), task, output.write, follow, attempt, member, setup, stage, output.write_error
    )


@click.command()
@job_argument()
@json_option
def wait(job: str | None, as_json: bool) -> None:
    """Wait for JOB, by default the latest, to end, and exit with its exit code. Ctrl-C only stops waiting.

    \b
    Example:
      gpuhop wait train && python plot.py
    """
    foreground.follow(JobHandle(records.find(job)), as_json, is_owner=False)
