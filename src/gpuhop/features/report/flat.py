"""These functions lay a report out as one table of plain values, for CSV and for Python."""

from collections.abc import Iterator, Sequence

from .report import Report
from .sweep import Value


def table(report: Report, metrics: Sequence[str]) -> Iterator[Sequence[Value]]:
    """Yield the names of the columns, and then a row for each task or, with `over`, each setting."""
    sweep, groups = report.sweep, report.groups
    if groups is None:
        columns = sweep.columns(metrics)
        yield [column.name for column in columns]
        yield from ([column.value(row) for column in columns] for row in sweep.rows)
        return
    jobs = ["job"] if groups.by_job else []
    yield [*jobs, *groups.parameters, "count", "missing", *(f"{m} {s}" for m in metrics for s in ("mean", "std"))]
    for group in groups.ranked:
        cells: list[Value] = [group.job] if jobs else []
        cells += [*map(group.parameters.get, groups.parameters), len(group.succeeded), group.describe_missing()]
        for spread in map(group.metrics.get, metrics):
            cells += [spread.mean, spread.std] if spread else [None, None]
        yield cells


def position_of_best(report: Report) -> int | None:
    """Return which of the table's rows is the best, if any is."""
    if report.groups:
        return report.groups.ranked.index(report.groups.best) if report.groups.best else None
    return report.sweep.rows.index(report.sweep.best.rows[0]) if report.sweep.best else None
