"""These functions render the part of an HTML page that shows results: curves, tasks, settings and parameters."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...model.status import Record
from ...remote.host.metrics import History
from ...remote.metrics import names
from ...remote.system import formatting
from . import charts, html
from .best import Best
from .groups import Groups
from .html import Cell, Html
from .rows import Row
from .sweep import Column, Sweep, extremes_in, number

TONES = {"succeeded": "good", "running": "c0", "interrupted": "warn"}
TONES |= dict.fromkeys(("pending", "pruned", "cancelled"), "quiet")

_MOST_METRICS = 30
_MAX_CHARTS = 9
_MAX_CURVES = 30
_COLOURED_CURVES = 5
_MAX_VALUES = 16
_MAX_DOTS = 200
_OUTLIER_FACTOR = 10_000


class Results(NamedTuple):
    """This is what a page shows of its tasks' results."""

    sweep: Sweep
    groups: Groups | None
    histories: Mapping[tuple[str, int], Mapping[str, History]]  # By job and task.
    conclusions: Sequence[str]
    warnings: Sequence[str]


def drawn_metrics(sweep: Sweep) -> list[str]:
    """Return the metrics that get a chart: the most interesting ones that are not counters."""
    extremes = extremes_in(sweep.metrics)
    plain = (extremes[name][1] if name in extremes else name for name in sweep.by_interest())
    return [name for name in dict.fromkeys(plain) if not names.counter_kind(name)][:_MAX_CHARTS]


def drawn_rows(sweep: Sweep) -> list[Row]:
    """Return the tasks that get a curve: the best ones, and an even sample of the rest."""
    rows = [row for row in _in_order(sweep) if row.metrics]
    rest = rows[_COLOURED_CURVES:]
    stride = max(math.ceil(len(rest) / (_MAX_CURVES - _COLOURED_CURVES)), 1)
    return rows[:_COLOURED_CURVES] + rest[::stride]


def render(records: Sequence[Record], results: Results) -> Html:
    """Return the page of several jobs."""
    title = ", ".join(f"{record.name} ({record.id})" for record in records)
    return html.page(title, *conclusions(results), *sections(results))


def conclusions(results: Results) -> list[Html]:
    lead = [html.paragraph(text, "lead" if text.startswith("Best") else "") for text in results.conclusions]
    return [*lead, *(html.paragraph(text, "warn") for text in results.warnings)]


def sections(results: Results) -> list[Html]:
    sweep = results.sweep
    found = [html.section("Metrics", *_curves(results))]
    if results.groups:
        found.append(html.section("Settings", _settings(sweep, results.groups)))
    found.append(html.section("Tasks", _tasks(sweep)))
    if sweep.best:
        found.append(
            html.section(
                f"{sweep.best.goal.metric} by parameter", _scatters(sweep, sweep.best), _parameters(sweep.best)
            )
        )
    return found


def _in_order(sweep: Sweep) -> list[Row]:
    """Return the ranked rows, best first, followed by the others."""
    if not sweep.best:
        return sweep.rows
    ranked = {(row.job, row.status.task) for row in sweep.best.rows}
    return sweep.best.rows + [row for row in sweep.rows if (row.job, row.status.task) not in ranked]


def _tasks(sweep: Sweep) -> Html:
    metrics = sweep.by_interest()
    columns = sweep.columns(metrics[:_MOST_METRICS])
    rows = sweep.rows if sweep.is_sorted else _in_order(sweep)
    left_out = len(metrics) - _MOST_METRICS
    note = f"{formatting.count(left_out, 'more metric')} not shown; --metric chooses." if left_out > 0 else ""
    cells = ([_cell(column, row) for column in columns] for row in rows)
    return html.join([html.table([column.name for column in columns], cells), html.paragraph(note, "quiet")])


def _cell(column: Column, row: Row) -> html.Value:
    value = column.value(row)
    if (column.kind, column.key) == ("own", "state"):
        return Cell(row.status.state, tone=TONES.get(row.status.state, "bad"))
    return Cell(value, number(value)) if isinstance(value, str) else value


def _settings(sweep: Sweep, groups: Groups) -> Html:
    metrics = sweep.by_interest()[:_MOST_METRICS]
    rows = (
        [
            group.label,
            len(group.succeeded),
            group.describe_missing(),
            *(Cell(each.describe(), each.mean) if each else None for each in map(group.metrics.get, metrics)),
        ]
        for group in groups.ranked
    )
    return html.table(["setting", "count", "missing", *metrics], rows)


def _parameter_names(best: Best) -> list[str]:
    return list(dict.fromkeys(name for row in best.rows for name in row.parameters))


def _scatters(sweep: Sweep, best: Best) -> Html:
    """Return a chart of the metric against each parameter that varies. Pruned tasks are grey, at their last value."""
    metric = best.goal.metric
    limit = _limit(row.metrics[metric] for row in best.rows[:_COLOURED_CURVES])
    pruned = [row for row in sweep.rows if row.status.state == "pruned"]
    shown = [row for row in [*best.rows, *pruned] if abs(row.metrics.get(metric, math.nan)) <= limit]
    shown = shown[:: math.ceil(len(shown) / _MAX_DOTS)]

    def tone(row: Row) -> str:
        if row is best.rows[0]:
            return "good"
        return "c0" if row.has_succeeded else "quiet"

    drawn: list[Html] = []
    for name in _parameter_names(best):
        rows = [row for row in reversed(shown) if name in row.parameters]
        dots = [charts.Dot(row.label, row.parameters[name], row.metrics[metric], tone(row)) for row in rows]
        if len({dot.x for dot in dots}) > 1 and len(drawn) < _MAX_CHARTS:
            drawn.append(charts.scatter(f"{metric} against {name}", dots, _short))
    return charts.side_by_side(drawn)


def _limit(best_values: Iterable[float]) -> float:
    """Return the size beyond which a value is not drawn, since one that has exploded would flatten all the others."""
    return _OUTLIER_FACTOR * max((abs(value) for value in best_values if math.isfinite(value)), default=0) or math.inf


def _parameters(best: Best) -> Html:
    """Return a table of the best, median and worst result for each value of each parameter."""
    rows: list[list[html.Value]] = []
    for name in _parameter_names(best):
        groups: dict[str, list[float]] = {}
        for row in (row for row in best.rows if name in row.parameters):
            groups.setdefault(row.parameters[name], []).append(row.metrics[best.goal.metric])
        if 1 < len(groups) <= _MAX_VALUES and len(groups) < len(best.rows):
            for at, (value, found) in enumerate(groups.items()):
                label = Cell(value, number(value), "" if at else "good")
                rows.append([name, label, len(found), found[0], statistics.median(found), found[-1]])
    return html.table(["parameter", "value", "tasks", "best", "median", "worst"], rows)


def _curves(results: Results) -> list[Html]:
    """Return a chart for each metric that was reported more than once, and their legend."""
    rows = drawn_rows(results.sweep)
    tones = [f"c{at}" if at < _COLOURED_CURVES else "quiet" for at in range(len(rows))]
    drawn = []
    for name in drawn_metrics(results.sweep):
        of_rows = (results.histories[row.job, row.status.task].get(name) for row in rows)
        found = [(row, history, tone) for row, history, tone in zip(rows, of_rows, tones, strict=True) if history]
        counters = {history.counter for _, history, _ in found if len(history.points) > 1}
        if counters:
            counter = counters.pop() if len(counters) == 1 else None
            limit = _limit(point.value for point in found[0][1].points)
            lines = [charts.Curve(row.label, _points(history, counter, limit), tone) for row, history, tone in found]
            drawn.append(charts.curves(f"{name}, by {counter or 'order of printing'}", lines[::-1], _short, _short))
    if not any(drawn):
        return []
    legend = {row.label: tone for row, tone in zip(rows, tones, strict=True) if tone != "quiet"}
    if len(rows) > len(legend):
        legend[formatting.count(len(rows) - len(legend), "other task")] = "quiet"
    return [charts.side_by_side(drawn), charts.legend(legend)]


def _points(history: History, counter: str | None, limit: float) -> list[tuple[float, float]]:
    """Return a curve's points along that counter or, with None, in the order of their reports."""
    places = [getattr(point, counter or "report") for point in history.points]
    values = [point.value if abs(point.value) <= limit else math.nan for point in history.points]
    return [(place, value) for place, value in zip(places, values, strict=True) if math.isfinite(place)]


def _short(value: float) -> str:
    """Format a number for an axis, as in 1.5k."""
    for size, suffix in ((1e12, None), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.5g}{suffix}" if suffix else f"{value:.3g}"
    return f"{value:.5g}"
