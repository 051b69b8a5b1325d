"""`cancel` and `rm`."""

import sys
import time

import click

from ..client import records
from ..client.job import JobHandle
from ..client.overview import statuses
from ..formats import wording
from ..formats.errors import GpuhopError
from ..model import units
from ..model.status import Status
from . import output
from .arguments import Parsed, job_argument, json_option


@click.command()
@job_argument(many=True, required=True)
@json_option
def cancel(jobs: tuple[str, ...], as_json: bool) -> None:
    """Stop each JOB, and wait until its processes are gone. `resume` can take it up again.

    \b
    Example:
      gpuhop cancel train
    """
    handles = [JobHandle(records.find(job)) for job in jobs]
    # Waiting jobs first, or they would start on the GPUs that the others give up.
    states = {status.record.id: status.state for status in statuses([handle.record for handle in handles])}
    ended = {}
    for handle in sorted(handles, key=lambda handle: states[handle.record.id] != "queued"):
        status = ended[handle.record.id] = handle.cancel()
        if status.state == "unknown":
            raise GpuhopError(f"job {status.record.id} was told to stop, but its state is unknown: {status.reason}")
        outcome = "is cancelled" if status.state == "cancelled" else f"had already ended: {status.state}"
        output.say(f"job {status.record.id} {outcome}")
        if status.starts and handle.job.keeps_edits:
            from .attend import bring_home

            bring_home(handle, status)
    if as_json:
        values = [ended[handle.record.id].to_json() for handle in handles]
        output.show_json(values[0] if len(values) == 1 else values)


@click.command()
@job_argument(many=True)
@click.option(
    "--older-than",
    metavar="DURATION",
    type=Parsed(units.duration),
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
    wanted = list({record.id: record for record in map(records.find, jobs)}.values())
    found = statuses(
        wanted or [r for r in records.newest_first(output.warn) if time.time() - r.created >= (older_than or 0)]
    )
    if older_than is not None:
        found = [status for status in found if time.time() - status.last_active >= older_than]
    unreadable = [status for status in found if status.is_unreadable]
    for status in unreadable:
        if force:
            records.remove(status.record)
        outcome = "is forgotten, and its folder is left as it is" if force else "stays (--force forgets it)"
        output.say(f"job {status.record.id} cannot be reached, so it {outcome}")
    found = [status for status in found if not status.is_unreadable]
    doomed = [
        status for status in found if status.has_ended or (force and status.state == "unknown" and status.is_elsewhere)
    ]
    spared = [status for status in found if status not in doomed]
    for status in spared:
        advice = (
            "If it is dead, add --force"
            if status.state == "unknown" and status.is_elsewhere
            else f"Stop it first: gpuhop cancel {status.record.id}"
        )
        output.say(f"job {status.record.id} is {status.state}, so it stays. {advice}")
    handles = [JobHandle(status.record) for status in doomed]
    if not yes:
        _confirm([status for status, handle in zip(doomed, handles, strict=True) if handle.has_unfetched_outputs()])
    for status, handle in zip(doomed, handles, strict=True):
        try:
            handle.remove(status)
        except GpuhopError as error:
            if not force:
                raise GpuhopError(
                    f"{error}\nTo forget job {status.record.id} and leave its files, add --force"
                ) from None
            records.remove(status.record)
            output.say(f"job {status.record.id} is forgotten, and its files are left: {error}")
    for handle in {repr(handle.record.target): handle for handle in handles}.values():
        handle.prune_code()
    output.say(f"removed {wording.count(len(doomed), 'job')}")
    if as_json:
        output.show_json({"removed": [status.record.id for status in doomed]})
    sys.exit(2 if jobs and (spared or (unreadable and not force)) else 0)


def _confirm(with_outputs: list[Status]) -> None:
    if not with_outputs:
        return
    listing = "".join(f"\n  {s.record.id} ({s.record.name})  {s.record.folder}" for s in with_outputs[:20])
    more = f"\n  and {len(with_outputs) - 20:,} more" if len(with_outputs) > 20 else ""
    output.say(f"this would delete outputs that were never fetched, in:{listing}{more}")
    if not sys.stdin.isatty():
        raise GpuhopError("nothing was removed. Add -y to delete them")
    if not click.confirm("Delete them?", err=True):
        raise GpuhopError("nothing was removed")
