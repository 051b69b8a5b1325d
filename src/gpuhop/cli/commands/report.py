"""This module defines the command `report`."""

from typing import TYPE_CHECKING

import click

from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from ...ui import output
from ..arguments import job_argument, json_option

if TYPE_CHECKING:
    from ...features.report.sweep import Column, Row, Sweep

_METRICS_IN_A_TABLE = 12
_METRICS_IN_CSV = 1000
_WIDEST_CELL = 100


@click.command()
@job_argument()
@click.option("--sort", metavar="[-]NAME", multiple=True, help="Sort by this column; with -, highest first.")
@click.option("--metric", "patterns", metavar="GLOB", multiple=True, help="Show only the metrics that match.")
@click.option("--whole-logs", is_flag=True, help="Read long logs whole, however long that takes.")
@click.option("--html", metavar="FILE", type=click.Path(dir_okay=False), help="Write a page that needs no network.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def report(
    job: str | None,
    sort: tuple[str, ...],
    patterns: tuple[str, ...],
    whole_logs: bool,
    html: str | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Table the tasks of JOB, by default the latest, with the last value of each metric, and say how busy its
    GPUs were. Tasks print metrics as name=value, name:value or lines of JSON, or write $GPUHOP_OUT/metrics.json.

    \b
    Examples:
      gpuhop report --sort val_loss
      gpuhop report train --sort -acc --metric 'val*' --csv > results.csv
      gpuhop report --html report.html
    """
    from ...features.report import collect, csv, job_page, samples
    from ...features.report.html import write
    from ...features.report.sweep import Sweep
    from ...jobs import records
    from ...jobs.handle import JobHandle
    from ...remote.jobdir import paths

    if as_csv and as_json:
        raise click.UsageError("--csv and --json both print the table. Choose one.")
    handle = JobHandle(records.find(job))
    handle.store.preload(paths.TASKS)
    status = handle.status()
    if not status.shards:
        raise GpuhopError(f"job {handle.record.id} cannot be read: {status.reason}")
    warnings: list[str] = []
    rows = collect.rows(handle, status, whole_logs, warnings.append)
    for warning in warnings:
        output.warn(output.plain(warning))
    sweep = Sweep(rows, sort, patterns)
    page = None
    if html is not None:
        page = collect.for_page(handle, status, sweep, whole_logs, warnings)
        write(html, job_page.render(page))
        output.say(f"wrote {html}")
    if as_csv:
        output.show(csv.lines(_columns(sweep, _METRICS_IN_CSV), sweep.rows))
        return
    use = page.usage if page else samples.assess(handle, status)
    if as_json:
        chosen = set(sweep.metrics)
        shown = (
            row._replace(metrics={n: v for n, v in row.metrics.items() if n in chosen}) if patterns else row
            for row in sweep.rows
        )
        more = {"best": sweep.best.to_json() if sweep.best else None, "gpu_use": use.to_json() if use else None}
        output.show_json({**status.to_json(), **more, "task_list": [row.to_json() for row in shown]})
        return
    lines = [] if html else _table(sweep)
    remarks = [job_page.describe_best(sweep.best)] if sweep.best else []
    if use:
        remarks += [use.describe(), *use.advice]
    if lines and remarks:
        lines.append("")
    output.show([*lines, *map(output.one_line, remarks)])
    if not sweep.metrics:
        output.say("no metrics were found. A task prints them as name=value, or writes $GPUHOP_OUT/metrics.json")


def _columns(sweep: "Sweep", most: int) -> list["Column"]:
    """Return the columns with at most `most` metrics, and tell the user if some are left out."""
    if len(sweep.metrics) > most:
        left_out = formatting.count(len(sweep.metrics) - most, "more metric")
        output.say(f"{left_out} not shown; --metric chooses, and --json has them all")
    return sweep.columns(most)


def _table(sweep: "Sweep") -> list[str]:
    from ...features.report.html import number

    def cell(column: "Column", row: "Row") -> str:
        value = column.value(row)
        if value is None:
            return "-"
        if isinstance(value, str):
            return output.shorten(output.one_line(value), _WIDEST_CELL)
        if (column.kind, column.key) == ("own", "seconds"):
            return formatting.duration(value)
        return number(value)

    columns = _columns(sweep, _METRICS_IN_A_TABLE)
    own = {"seconds": "TIME"}
    header = [own.get(c.name, c.name.upper()) if c.kind == "own" else output.one_line(c.name) for c in columns]
    return output.table([header, *([cell(column, row) for column in columns] for row in sweep.rows)])
