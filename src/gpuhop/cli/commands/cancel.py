"""This module defines the commands `cancel` and `rm`."""

import contextlib
import sys
import time

import click

from ...features.attach import ssh_hosts
from ...jobs import records
from ...jobs.cancel import cancel as cancel_jobs
from ...jobs.cancel import cancel_tasks
from ...jobs.handle import JobHandle
from ...jobs.query import statuses
from ...jobs.remove import Removal, remove
from ...model import parsers
from ...model.status import Record, Status
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from ...ui import output
from ..arguments import Parsed, job_argument, json_option, tasks_option


@click.command()
@job_argument(many=True, required=True)
@tasks_option("Stop or withdraw only this task of a sweep; repeatable.")
@json_option
def cancel(jobs: tuple[str, ...], tasks: tuple[int, ...], as_json: bool) -> None:
    """Stop each JOB, and wait until its processes are gone. `resume` can take it up again.

    \b
    Examples:
      gpuhop cancel train
      gpuhop cancel lr --task 7 --task 9
    """
    if tasks:
        if len(jobs) > 1:
            raise click.UsageError("--task goes with one job.")
        status = cancel_tasks(JobHandle(records.find(jobs[0])), tasks)
        if as_json:
            output.show_json(status.to_json())
        return
    wanted, is_complete = _find_each(jobs)
    values = [status.to_json() for status in cancel_jobs(wanted) if status]
    if as_json and (values or len(jobs) > 1):
        output.show_json(values[0] if len(jobs) == 1 else values)
    sys.exit(0 if is_complete and len(values) == len(wanted) else 2)


def _find_each(jobs: tuple[str, ...]) -> tuple[list[Record], bool]:
    """Return the records of the jobs that exist, and whether all do. If only one is named and is missing, raise."""
    found = []
    for job in jobs:
        try:
            found.append(records.find(job))
        except GpuhopError as error:
            if len(jobs) == 1:
                raise
            output.say(f"error: {error}")
    return found, len(found) == len(jobs)


@click.command()
@job_argument(many=True)
@click.option(
    "--older-than",
    metavar="DURATION",
    type=Parsed(parsers.duration),
    help="Every job that ended this long ago.",
)
@click.option("-y", "--yes", is_flag=True, help="Delete outputs without asking.")
@click.option("--force", is_flag=True, help="Remove a job even if its target cannot confirm that it has ended.")
@json_option
def rm(jobs: tuple[str, ...], older_than: float | None, yes: bool, force: bool, as_json: bool) -> None:
    """Delete each JOB's folder and record. Running jobs are left alone.

    Asks first if a job has outputs that were never downloaded.

    \b
    Examples:
      gpuhop rm train
      gpuhop rm --older-than 30d -y
    """
    if bool(jobs) == (older_than is not None):
        raise click.UsageError("Give either jobs or --older-than.")
    wanted, is_complete = _find_each(jobs)
    if older_than is None:
        found = statuses(list({record.id: record for record in wanted}.values()))
    else:
        old = [record for record in records.newest_first(output.warn) if time.time() - record.created >= older_than]
        found = [status for status in statuses(old) if time.time() - status.last_active >= older_than]
    try:
        results = remove(found, force, None if yes else _confirm_deleting_outputs)
    finally:
        with contextlib.suppress(OSError):  # The disk may be full, and `rm` is the remedy for that.
            ssh_hosts.drop_removed_jobs()
    removed = [status.record.id for status, result in zip(found, results, strict=True) if result is Removal.REMOVED]
    output.say(f"removed {formatting.count(len(removed), 'job')}")
    if as_json:
        output.show_json({"removed": removed})
    has_failed = Removal.FAILED in results or (bool(jobs) and Removal.SPARED in results)
    sys.exit(2 if has_failed or not is_complete else 0)


def _confirm_deleting_outputs(with_outputs: list[Status]) -> bool:
    listing = "".join(f"\n  {s.record.id} ({s.record.name})  {s.record.folder}" for s in with_outputs[:20])
    more = f"\n  and {len(with_outputs) - 20:,} more" if len(with_outputs) > 20 else ""
    output.say(f"this would delete outputs that were never downloaded, in:{listing}{more}")
    if not sys.stdin.isatty():
        output.say("error: those were not removed. Add -y to delete them")
        return False
    return click.confirm("Delete them?", err=True)
