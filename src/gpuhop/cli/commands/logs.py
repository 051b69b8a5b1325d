"""`logs` and `wait`."""

import click

from ...jobs import records
from ...jobs.handle import JobHandle
from ...jobs.logs import LogCopier, LogStream, Write
from ...model import parsers
from ...model.status import Status
from ...remote.jobdir import paths
from ...remote.jobdir.journal import SUCCEEDED
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from ...ui import output
from ...ui.stage_logs import StageLogs
from .. import foreground
from ..arguments import Parsed, job_argument, json_option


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
@click.option("--setup", is_flag=True, help="The output of --setup instead.")
@click.option(
    "--stage", type=click.Choice(["check", "python", "prepare", "smoke"]), help="The output of this stage instead."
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
        raise click.UsageError("--setup goes only with --node, and --attempt does not go with --follow.")
    copy_logs(JobHandle(records.find(job)), task, output.write, follow, attempt, member, setup, stage)


def copy_logs(
    handle: JobHandle,
    task: int | None,
    write: Write,
    follow: bool = False,
    attempt: int | None = None,
    member: int | None = None,
    setup: bool = False,
    stage: str | None = None,
) -> None:
    if stage and stage not in handle.stages:
        raise GpuhopError(f"job {handle.record.id} has no {stage} stage")
    if handle.stages and not stage and task is None:
        stage = _telling_stage(handle.status(), follow)
    handle = handle.stages[stage] if stage else handle
    if task is not None:
        handle.check_task(task)
    elif handle.record.kind == "run":
        task = 0
    status = handle.status()
    ledger = handle.progress.ledger
    if member and not setup and any(ledger.attempts) and member >= max(ledger.members.values(), default=1):
        raise GpuhopError(f"job {status.record.id} has no node or rank {member}. They are counted from 0")
    if attempt is not None:
        _show_attempt(handle, task, attempt, member)
    elif setup or (
        status.has_ended and not any(ledger.attempts) and (task is None or ledger.states[task] != SUCCEEDED)
    ):
        _show_setup(handle, status, member or 0, write)
    else:
        _show_tasks(handle, status, task, member, follow, write)


def _telling_stage(status: Status, follow: bool) -> str | None:
    """Until the job itself starts, the stage that has most lately run."""
    begun = [stage.record.name for stage in status.stages if stage.starts and stage.seconds is not None]
    if not (status.stage or not status.starts) or not begun or (follow and not status.has_ended):
        return None
    output.say(f"this is the output of the {begun[-1]} stage; the job itself has not started")
    return begun[-1]


def _show_attempt(handle: JobHandle, task: int | None, attempt: int, member: int | None) -> None:
    if task is None:
        raise click.UsageError("--attempt needs --task.")
    attempts = handle.progress.ledger.attempts[task]
    if attempt >= attempts:
        raise GpuhopError(f"task {task} has had {formatting.count(attempts, 'attempt')}, counted from 0")
    stream = LogStream(handle.folder, output.write, prefixed=False, only_member=member)
    stream.open(task, attempt, handle.progress.ledger.members.get(attempt, 1))
    stream.finish()


def _show_setup(handle: JobHandle, status: Status, node: int, write: Write) -> None:
    for start in status.starts[-1:]:
        LogCopier(handle.folder, paths.setup_log(start, node), write).finish()
    if status.has_ended and status.reason:
        output.say(f"job {status.record.id}: {status.state}: {status.reason}")


def _show_tasks(
    handle: JobHandle, status: Status, task: int | None, member: int | None, follow: bool, write: Write
) -> None:
    ledger = handle.progress.ledger
    stream = LogStream(handle.folder, write, prefixed=task is None, only_task=task, only_member=member)
    numbers = range(handle.record.total) if task is None else [task]
    for number in numbers:
        if ledger.attempts[number] or ledger.states[number] == SUCCEEDED:  # It may have been carried over.
            attempt = ledger.attempts[number] - 1
            stream.open(number, attempt, ledger.members.get(attempt, 1))
            if not (follow and number in ledger.running):
                stream.close(number)
    if not any(ledger.attempts[number] or ledger.states[number] == SUCCEEDED for number in numbers):
        what = "no task has" if task is None else f"task {task} has not"
        output.say(f"{what} started; job {status.record.id} is {status.state}")
    if follow:
        stages = StageLogs(handle, output.write_error if status.stage else None, output.say)

        def on_status(status: Status) -> None:
            stages.update(status)
            stream.copy()

        for current in handle.watch(stream.on_event, on_status):
            if current.needs_submit and not current.rate:
                output.say(f"job {current.record.id} is queued: {current.reason}")
                break
            if (
                task is not None
                and ledger.status(task, 0.0).state in ("succeeded", "failed", "timeout", "oom")
                and handle.record.kind == "sweep"
            ):
                break
        stream.finish()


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
