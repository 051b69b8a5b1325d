"""These functions lay out a report's tasks or settings, as a table or as CSV."""

from collections.abc import Iterator

from ..features.report import csv, flat
from ..features.report.groups import Groups
from ..features.report.html import number
from ..features.report.report import Report
from ..features.report.rows import Row
from ..features.report.sweep import Column, Sweep
from ..remote.metrics import names
from ..remote.system import formatting
from . import output

_METRICS_IN_A_TABLE = 12
_METRICS_OF_SETTINGS = 6
_METRICS_IN_CSV = 1000
_WIDEST_CELL = 100


def table(report: Report) -> list[str]:
    return _of_settings(report.sweep, report.groups) if report.groups else _of_tasks(report.sweep)


def as_csv(report: Report) -> Iterator[str]:
    metrics = _first(report.sweep, report.sweep.by_interest(with_repeats=True), _METRICS_IN_CSV)
    return map(csv.line, flat.table(report, metrics))


def _first(sweep: Sweep, by_interest: list[str], most: int) -> list[str]:
    """Return at most that many of the metrics, in the order of their columns. Tell the user if some are left out."""
    if len(by_interest) > most:
        left_out = formatting.count(len(by_interest) - most, "more metric")
        output.say(f"{left_out} not shown; --metric chooses, and --json has them all")
    shown = set(by_interest[:most])
    return [name for name in sweep.metrics if name in shown]


def _of_tasks(sweep: Sweep) -> list[str]:
    columns = sweep.columns(_first(sweep, sweep.by_interest(), _METRICS_IN_A_TABLE))
    own = {"seconds": "TIME"}
    header = [own.get(c.name, c.name.upper()) if c.kind == "own" else output.one_line(c.name) for c in columns]
    return output.table([header, *([_cell(column, row) for column in columns] for row in sweep.rows)])


def _cell(column: Column, row: Row) -> str:
    value = column.value(row)
    if value is None or isinstance(value, str):
        return _text(value)
    return formatting.duration(value) if (column.kind, column.key) == ("own", "seconds") else number(value)


def _text(value: str | None) -> str:
    return "-" if value is None else output.shorten(output.one_line(value), _WIDEST_CELL)


def _of_settings(sweep: Sweep, groups: Groups) -> list[str]:
    metrics = _first(
        sweep, [name for name in sweep.by_interest() if not names.counter_kind(name)], _METRICS_OF_SETTINGS
    )
    jobs = ["JOB"] if groups.by_job else []
    rows = [[*jobs, *map(_text, groups.parameters), "COUNT", *map(_text, metrics), "MISSING"]]
    for group in groups.ranked:
        setting = [group.job] * len(jobs) + [_text(group.parameters.get(name)) for name in groups.parameters]
        spreads = [spread.describe() if spread else "-" for spread in map(group.metrics.get, metrics)]
        rows.append([*setting, str(len(group.succeeded)), *spreads, group.describe_missing()])
    is_whole = not any(group.missing for group in groups.ranked)
    return output.table([row[:-1] for row in rows] if is_whole else rows)
