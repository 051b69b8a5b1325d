"""`cancel` and `rm`."""

import contextlib
import sys
import time

import click

from ...jobs import records
from ...jobs.handle import JobHandle
from ...jobs.query import statuses
from ...model import parsers
from ...model.status import Record, Status
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError, explain_any
from ...ui import output
from ..arguments import Parsed, job_argument, json_option


@click.command()
@job_argument(many=True, required=True)
@json_option
def cancel(jobs: tuple[str, ...], as_json: bool) -> None:
    """Stop each JOB, and wait until its processes are gone. `resume` can take it up again.

    \b
    Example:
      gpuhop cancel train
    """
    wanted, is_complete = _find_each(jobs)
    # Waiting jobs first, or they would start on the GPUs that the others give up.
    states = {status.record.id: status.state for status in statuses(wanted)}
    ended: dict[str, Status] = {}
    for record in sorted(wanted, key=lambda record: states[record.id] != "queued"):
        try:
            ended[record.id] = ended.get(record.id) or _cancel(JobHandle(record))
        except (GpuhopError, OSError) as error:
            output.say(f"error: cannot cancel job {record.id}: {explain_any(error)}")
    values = [ended[record.id].to_json() for record in wanted if record.id in ended]
    if as_json and (values or len(jobs) > 1):
        output.show_json(values[0] if len(jobs) == 1 else values)
    sys.exit(0 if is_complete and len(values) == len(wanted) else 2)


def _cancel(handle: JobHandle) -> Status:
    status = handle.cancel()
    if status.state == "unknown":
        raise GpuhopError(f"it was told to stop, but its state is unknown: {status.reason}")
    outcome = "is cancelled" if status.state == "cancelled" else f"had already ended: {status.state}"
    output.say(f"job {status.record.id} {outcome}")
    if status.starts and handle.job.keeps_edits:
        from ..foreground import bring_home

        bring_home(handle, status)
    return status


def _find_each(jobs: tuple[str, ...]) -> tuple[list[Record], bool]:
    """Return the records of those that exist, and whether all do."""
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
@click.option("--force", is_flag=True, help="Vouch that a silent job is dead, or forget an unreachable one.")
@json_option
def rm(jobs: tuple[str, ...], older_than: float | None, yes: bool, force: bool, as_json: bool) -> None:
    """Delete each JOB's folder and record. Running jobs are spared.

    Asks first if a job has outputs that were never fetched.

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
    doomed = [status for status in found if _may_be_removed(status, force)]
    stay = [status for status in found if status not in doomed and not (force and status.is_unreadable)]
    refused = [] if yes else _refused([status for status in doomed if _has_unfetched_outputs(status)])
    removed = [status for status in doomed if status not in refused and _remove(status, force)]
    for record in {repr(status.record.target): status.record for status in removed}.values():
        with contextlib.suppress(GpuhopError, OSError):  # The next `rm` prunes what this one could not.
            JobHandle(record).prune_code()
    output.say(f"removed {formatting.count(len(removed), 'job')}")
    if as_json:
        output.show_json({"removed": [status.record.id for status in removed]})
    sys.exit(2 if (jobs and stay) or not is_complete or len(removed) < len(doomed) else 0)


def _may_be_removed(status: Status, force: bool) -> bool:
    """Say why not, if it may not. With `force`, a job that cannot be reached is forgotten here."""
    job_id = status.record.id
    if status.is_unreadable:
        if force:
            records.remove(status.record)
        outcome = "is forgotten, and its folder is left as it is" if force else "stays (--force forgets it)"
        output.say(f"job {job_id} cannot be reached, so it {outcome}")
        return False
    is_silent = status.state == "unknown" and status.is_elsewhere
    if status.has_ended or (force and is_silent):
        return True
    advice = "If it is dead, add --force" if is_silent else f"Stop it first: gpuhop cancel {job_id}"
    output.say(f"job {job_id} is {status.state}, so it stays. {advice}")
    return False


def _has_unfetched_outputs(status: Status) -> bool:
    """A job that cannot be looked through may have some."""
    try:
        return JobHandle(status.record).has_unfetched_outputs()
    except (GpuhopError, OSError):
        return True


def _refused(with_outputs: list[Status]) -> list[Status]:
    """Ask whether those outputs may go, and return the jobs that must stay."""
    if not with_outputs:
        return []
    listing = "".join(f"\n  {s.record.id} ({s.record.name})  {s.record.folder}" for s in with_outputs[:20])
    more = f"\n  and {len(with_outputs) - 20:,} more" if len(with_outputs) > 20 else ""
    output.say(f"this would delete outputs that were never fetched, in:{listing}{more}")
    if not sys.stdin.isatty():
        output.say("error: those were not removed. Add -y to delete them")
        return with_outputs
    return [] if click.confirm("Delete them?", err=True) else with_outputs


def _remove(status: Status, force: bool) -> bool:
    record = status.record
    try:
        JobHandle(record).remove(status)
    except (GpuhopError, OSError) as error:
        is_resumed = statuses([record])[0].submission > status.submission
        if is_resumed or not force:
            advice = "" if is_resumed else "\nTo forget it and leave its files, add --force"
            output.say(f"error: job {record.id} stays: {explain_any(error)}{advice}")
            return False
        records.remove(record)
        output.say(f"job {record.id} is forgotten, and its files are left: {explain_any(error)}")
    return True
