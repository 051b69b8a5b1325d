"""`fetch`."""

import sys

import click

from ...jobs import records
from ...jobs.handle import JobHandle
from ...model import parsers
from ...remote.system import formatting
from ...ui import output
from ..arguments import Parsed, job_argument, json_option


@click.command()
@job_argument()
@click.argument("globs", metavar="[GLOB]...", nargs=-1, type=Parsed(parsers.pattern))
@click.option("--to", metavar="DIR", type=click.Path(file_okay=False), help="The default is gpuhop-out/JOB.")
@json_option
def fetch(job: str | None, globs: tuple[str, ...], to: str | None, as_json: bool) -> None:
    """Bring home the files of JOB that match, also while it runs. With no GLOB, those that it keeps.

    Exits 1 if a GLOB matches nothing, or a file could not be had whole.

    \b
    Examples:
      gpuhop fetch train
      gpuhop fetch train 'checkpoints/*.pt' --to models
    """
    result = bring_home(JobHandle(records.find(job)), list(globs) or None, to)
    if not result["files"] and not result["unmatched"]:
        output.say("the job has kept nothing. Name what to fetch, as in: gpuhop fetch JOB '*.pt'")
    if as_json:
        output.show_json(result)
    sys.exit(1 if result["missed"] or (globs and result["unmatched"]) else 0)


def bring_home(
    handle: JobHandle, globs: list[str] | None, to: str | None, is_unasked: bool = False
) -> dict[str, object]:
    from ...jobs import fetch

    result = fetch.fetch(handle.backend, handle.record, globs, to, is_unasked, output.warn)
    for pattern in [] if result.missed else result.unmatched:
        output.warn(f"no file matches {pattern}")
    for name in result.missed:
        output.warn(f"{name} could not be fetched: it kept changing, or is gone")
    if result.files:
        output.say(
            f"fetched {formatting.count(result.files, 'file')}, {parsers.show_size(result.size)}, to {result.folder}"
        )
    return result._asdict()
