"""This module defines the command `fetch`."""

import sys

import click

from ...jobs import records
from ...jobs.handle import JobHandle
from ...model import parsers
from ...ui import output
from ..arguments import Parsed, job_argument, json_option


@click.command()
@job_argument()
@click.argument("globs", metavar="[GLOB]...", nargs=-1, type=Parsed(parsers.pattern))
@click.option("--to", metavar="DIR", type=click.Path(file_okay=False), help="The default is gpuhop-out/JOB.")
@json_option
def fetch(job: str | None, globs: tuple[str, ...], to: str | None, as_json: bool) -> None:
    """Download the files of JOB that match, also while it runs. With no GLOB: $GPUHOP_OUT and --keep.

    Exits 1 if a GLOB matches nothing, or a file could not be downloaded.

    \b
    Examples:
      gpuhop fetch train
      gpuhop fetch train out/6
      gpuhop fetch train 'checkpoints/*.pt' --to models
    """
    from ...jobs import fetch as fetching

    handle = JobHandle(records.find(job))
    result = fetching.fetch(handle.store, handle.record, list(globs) or None, to, is_automatic=False)
    fetching.log_result(result)
    if not result.files and not result.unmatched:
        output.say("the job has kept nothing. Name what to fetch, as in: gpuhop fetch JOB '*.pt'")
    if as_json:
        output.show_json({key: getattr(result, key) for key in ("folder", "files", "size", "unmatched", "missed")})
    sys.exit(1 if result.missed or (globs and result.unmatched) else 0)
