"""This module defines the commands `trace` and `trace diff`."""

import math
import os
import sys

import click

from ...features.trace import summary
from ...features.trace.diff import Difference
from ...features.trace.profile import Profile, load
from ...model import parsers
from ...remote.system.errors import GpuhopError
from ...ui import output
from ...ui.trace_tables import as_lines
from ..arguments import Parsed, json_option

_ROWS, _JSON_ROWS = 10, 5


def _percent(text: str) -> float:
    try:
        if math.isfinite(value := float(text.strip().removesuffix("%"))):
            return value
    except ValueError:
        pass
    raise ValueError(f"'{text}' is not a percentage. Write, for example, 5 or 2.5")


@click.command()
@click.argument("words", metavar="[FILE, FOLDER or JOB] | diff A B", nargs=-1, type=click.Path(readable=False))
@click.option("--task", metavar="N", type=Parsed(parsers.whole_number), help="This task of a sweep.")
@click.option("--top", metavar="N", type=Parsed(parsers.positive), help="How many kernels and operators to list.")
@click.option(
    "--fail-above", metavar="PERCENT", type=Parsed(_percent), help="With diff, exit 1 if B is slower than A by more."
)
@click.option("--html", metavar="FILE", type=click.Path(dir_okay=False, readable=False), help="Also write a page.")
@json_option
def trace(
    words: tuple[str, ...], task: int | None, top: int | None, fail_above: float | None, html: str | None, as_json: bool
) -> None:
    """Sum up a Chrome trace, a folder with one for each rank, or those of a job run with --profile.

    The default is the latest job, and - is standard input. `diff` ranks what changed from A to B.

    \b
    Examples:
      gpuhop trace rank0.pt.trace.json.gz
      gpuhop trace lr-sweep --task 3
      gpuhop trace diff before after --fail-above 5
    """
    is_diff = words[:1] == ("diff",)
    is_valid = len(words) == 3 if is_diff else len(words) <= 1
    if not is_valid:
        raise click.UsageError("Give one FILE, FOLDER or JOB, or diff A B.")
    if fail_above is not None and not is_diff:
        raise click.UsageError("--fail-above goes with diff A B.")
    subjects: tuple[str | None, ...] = words[1:] if is_diff else words
    if not subjects:
        subjects = (None,)  # The latest job.
    if subjects.count("-") > 1:
        raise click.UsageError("Only one of A and B can be standard input.")
    if task is not None and all(map(_is_path, subjects)):
        raise click.UsageError("--task goes with a job, not with a file.")
    paths = [_find(subject, task) for subject in subjects]
    profiles = [load(path) for path in paths]
    found = Difference(*profiles) if is_diff else profiles[0]
    if fail_above is not None and (damaged := [file for profile in profiles for file in profile.damaged]):
        raise GpuhopError(f"{damaged[0]} is cut short or damaged, so --fail-above cannot compare it. Record it again")
    if html is not None:
        _write_page(
            html, found, [os.path.basename(subject or "") or subject or "the latest job" for subject in subjects]
        )
    if isinstance(found, Difference):
        _show_difference(found, top, fail_above, as_json)
    else:
        _show_profile(found, top, as_json)


def _show_profile(profile: Profile, top: int | None, as_json: bool) -> None:
    _warn(profile.warnings)
    if as_json:
        output.show_json(summary.as_json(profile, top or _JSON_ROWS))
    else:
        output.show(as_lines(summary.headline(profile), summary.tables(profile, top or _ROWS)))


def _show_difference(difference: Difference, top: int | None, fail_above: float | None, as_json: bool) -> None:
    _warn(difference.warnings)
    if as_json:
        output.show_json(difference.as_json())
    else:
        output.show(as_lines(difference.headline(), difference.tables(top or _ROWS)))
    if fail_above is not None and difference.percent > fail_above:
        output.say(f"the time changed by {difference.percent:+.2f}%, which is above --fail-above {fail_above:g}")
        sys.exit(1)


def _write_page(path: str, found: Profile | Difference, names: list[str]) -> None:
    from ...features.report import html, trace_page

    if isinstance(found, Difference):
        html.write(path, trace_page.of_difference(f"From {names[0]} (A) to {names[1]} (B)", found))
    else:
        html.write(path, trace_page.of_profile(f"Trace of {names[0]}", found))
    output.say(f"wrote {path}")


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        output.warn(output.one_line(warning))


def _is_path(subject: str | None) -> bool:
    return subject is not None and (subject == "-" or os.path.exists(subject))


def _find(subject: str | None, task: int | None) -> str:
    """Return the local path of the traces that an argument names. A job's traces are downloaded first."""
    if subject is not None and _is_path(subject):
        return subject
    from ...features.trace import fetch
    from ...jobs import records
    from ...jobs.handle import JobHandle

    try:
        record = records.find(subject)
    except GpuhopError as error:
        raise GpuhopError(f"{subject} is no file or folder, and {error}" if subject else str(error)) from None
    return fetch.of_job(JobHandle(record), task, output.warn)
