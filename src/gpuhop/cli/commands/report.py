"""This module defines the command `report`."""

import click

from ...model import parsers
from ...ui import output
from ..arguments import Parsed, job_argument, json_option


@click.command()
@job_argument(many=True)
@click.option(
    "--sort",
    metavar="[-]NAME",
    multiple=True,
    help="Sort by this column; with -, highest first. min:NAME and max:NAME sort by a metric's best epoch.",
)
@click.option("--over", metavar="NAME", multiple=True, help="Average over this parameter, such as the seed.")
@click.option("--metric", "globs", metavar="GLOB", multiple=True, help="Show only the metrics that match.")
@click.option(
    "--pattern",
    "patterns",
    metavar="REGEX",
    type=Parsed(parsers.metric_pattern),
    multiple=True,
    help="Also read each named group of this as a metric.",
)
@click.option("--whole-logs", is_flag=True, help="Read long logs whole, however long that takes.")
@click.option("--html", metavar="FILE", type=click.Path(dir_okay=False), help="Write a page that needs no network.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def report(
    jobs: tuple[str, ...],
    sort: tuple[str, ...],
    over: tuple[str, ...],
    globs: tuple[str, ...],
    patterns: tuple[str, ...],
    whole_logs: bool,
    html: str | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Table the tasks of each JOB, by default the latest, with the last value of each metric, and name the best.

    Metrics are read from what tasks print, and from what their loggers write under $GPUHOP_OUT.

    \b
    Examples:
      gpuhop report --sort min:val_loss
      gpuhop report lr more-seeds --over seed
      gpuhop report train --sort -acc --metric 'val*' --csv > results.csv
      gpuhop report --html report.html
    """
    from ...features.report.html import write
    from ...features.report.report import Report, Request
    from ...jobs import records
    from ...ui import report_tables

    if as_csv and as_json:
        raise click.UsageError("--csv and --json both print the table. Choose one.")
    wanted = {record.id: record for record in map(records.find, jobs or [None])}
    request = Request(sort, globs, over, patterns, whole_logs)
    found = Report(list(wanted.values()), request, lambda warning: output.warn(output.plain(warning)))
    if html is not None:
        write(html, found.page())
        output.say(f"wrote {html}")
    if as_csv:
        output.show(report_tables.as_csv(found))
        return
    if as_json:
        output.show_json(found.to_json())
        return
    lines = [] if html else report_tables.table(found)
    remarks = found.conclusions()
    if use := found.gpu_use():
        remarks += [use.describe(), *use.advice]
    if lines and remarks:
        lines.append("")
    output.show([*lines, *map(output.one_line, remarks)])
    if not found.sweep.metrics:
        output.say("no metrics were found. Print them as name=value, or describe their form with --pattern")
    elif found.sweep.goal is None and len(found.sweep.rows) > 1:
        output.say("no metric's name tells which way is better. To name the best, add --sort NAME or --sort -NAME")
