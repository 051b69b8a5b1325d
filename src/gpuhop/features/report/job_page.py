"""These functions render the HTML page of a job."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...model.status import Status
from ...remote.system import formatting
from ...remote.system.files import Json
from . import charts, html
from .html import Cell, Html
from .sweep import Best, Column, Row, Sweep, number
from .usage import MIN_SAMPLES, Reading, Usage

MOST_METRICS = 30

_MAX_CHARTS = 9
_MAX_CURVES = 30
_COLOURED_CURVES = 5
_MAX_LANES = 128
_MAX_GPU_CURVES = 32
_MAX_VALUES = 16
_LONGEST_LABEL = 160
_TONES = {"succeeded": "good", "running": "c0", "pending": "quiet", "interrupted": "warn"}


class Attempt(NamedTuple):
    """An `Attempt` is one run of a task, as the timeline shows it."""

    task: int
    start: str
    place: str
    began: float
    ended: float
    outcome: str


class PageData(NamedTuple):
    """This is all the data that a job's page shows."""

    status: Status
    sweep: Sweep
    usage: Usage | None
    readings: Sequence[Reading]
    attempts: Sequence[Attempt]
    histories: Mapping[int, Json]  # By task: see `remote/host/metrics.py`.
    causes: Sequence[Json]  # As `why` gives them.
    warnings: Sequence[str]


def drawn_metrics(sweep: Sweep, counters: Sequence[str]) -> list[str]:
    """Return the metrics that get a chart: the most interesting ones that are not step counters."""
    return [name for name in sweep.by_interest() if name.lower() not in counters][:_MAX_CHARTS]


def drawn_rows(sweep: Sweep) -> list[Row]:
    """Return the tasks that get a curve: the best ones, and an even sample of the rest."""
    rows = [row for row in _in_order(sweep) if row.metrics]
    rest = rows[_COLOURED_CURVES:]
    stride = max(math.ceil(len(rest) / (_MAX_CURVES - _COLOURED_CURVES)), 1)
    return rows[:_COLOURED_CURVES] + rest[::stride]


def render(page: PageData) -> Html:
    record, sweep = page.status.record, page.sweep
    submitted = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.created))
    clock, length = _clock(page)
    return html.page(
        f"{record.name} ({record.id})",
        html.paragraph(f"A {record.kind} on {record.target.name}, submitted {submitted}", "quiet"),
        html.figures(_figures(page)),
        html.paragraph(describe_best(sweep.best) if sweep.best else "", "lead"),
        *(html.paragraph(f"{text}.") for text in (page.usage.advice if page.usage else [])),
        *(html.paragraph(text, "warn") for text in page.warnings),
        html.section("Metrics", *_curves(page)),
        html.section("Tasks", _tasks(sweep)),
        html.section(f"{sweep.best.metric} by parameter", _parameters(sweep.best)) if sweep.best else "",
        html.section("Timeline", *_timeline(page, clock, length)),
        html.section("GPU use", *_gpu_use(page, clock)),
        html.section("Failures", *_failures(page)),
    )


def describe_best(best: Best) -> str:
    row = best.rows[0]
    return f"Best, with the {best.title} ({html.number(row.metrics[best.metric])}): {_label(row)}"


def _label(row: Row) -> str:
    text = " ".join(f"{name}={value}" for name, value in row.parameters.items()) or row.command
    if len(text) > _LONGEST_LABEL:
        text = text[:_LONGEST_LABEL] + "..."
    return f"task {row.status.task}, {text}"


def _in_order(sweep: Sweep) -> list[Row]:
    """Return the ranked rows, best first, followed by the others."""
    if not sweep.best:
        return sweep.rows
    ranked = {row.status.task for row in sweep.best.rows}
    return sweep.best.rows + [row for row in sweep.rows if row.status.task not in ranked]


def _figures(page: PageData) -> list[tuple[str, str]]:
    """Return the label and the value of each headline figure."""
    status, usage = page.status, page.usage
    pairs = [("State", status.state), ("Succeeded", f"{status.tasks.succeeded:,} of {status.tasks.total:,}")]
    others = {"Failed": status.tasks.failed, "Running": status.tasks.running, "Pending": status.tasks.pending}
    pairs += [(label, f"{number:,}") for label, number in others.items() if number]
    if status.seconds is not None:
        pairs.append(("Time", formatting.duration(status.seconds)))
    if usage:
        pairs.append(("GPUs busy", f"{usage.percent:.0f}%"))
    if status.cost is not None:
        pairs.append(("Cost", formatting.money(status.cost)))
    if usage and usage.idle_cost:
        pairs.append(("Of that, idle", formatting.money(usage.idle_cost)))
    return pairs


def _tasks(sweep: Sweep) -> Html:
    columns = sweep.columns(MOST_METRICS)
    rows = sweep.rows if sweep.is_sorted else _in_order(sweep)
    left_out = len(sweep.metrics) - MOST_METRICS
    note = f"{formatting.count(left_out, 'more metric')} not shown; --metric chooses." if left_out > 0 else ""
    cells = ([_cell(column, row) for column in columns] for row in rows)
    return html.join([html.table([column.name for column in columns], cells), html.paragraph(note, "quiet")])


def _cell(column: Column, row: Row) -> html.Value:
    value = column.value(row)
    if (column.kind, column.key) == ("own", "state"):
        return Cell(row.status.state, tone=_TONES.get(row.status.state, "bad"))
    return Cell(value, number(value)) if isinstance(value, str) else value


def _parameters(best: Best) -> Html:
    """Return a table of the best, median and worst result for each value of each parameter."""
    rows: list[list[html.Value]] = []
    for name in best.rows[0].parameters:
        groups: dict[str, list[float]] = {}
        for row in best.rows:
            groups.setdefault(row.parameters[name], []).append(row.metrics[best.metric])
        if 1 < len(groups) <= _MAX_VALUES and len(groups) < len(best.rows):
            for at, (value, found) in enumerate(groups.items()):
                label = Cell(value, number(value), "" if at else "good")
                rows.append([name, label, len(found), found[0], statistics.median(found), found[-1]])
    return html.table(["parameter", "value", "tasks", "best", "median", "worst"], rows)


def _curves(page: PageData) -> list[Html]:
    """Return a chart for each metric that was reported more than once, and their legend."""
    rows = [row for row in drawn_rows(page.sweep) if row.status.task in page.histories]
    tones = [f"c{at}" if at < _COLOURED_CURVES else "quiet" for at in range(len(rows))]
    drawn = []
    for name in next(iter(page.histories.values()), {}):
        histories = [page.histories[row.status.task][name] for row in rows]
        if any(len(points) > 1 for points in histories):
            counter = _shared_counter(histories)
            lines = [
                charts.Curve(_label(row), [(step[1] if counter else at, y) for at, y, step in points], tone)
                for row, points, tone in zip(rows, histories, tones, strict=True)
            ]
            drawn.append(charts.curves(f"{name}, by {counter or 'order of printing'}", lines[::-1], _short, _short))
    if not any(drawn):
        return []
    legend = {_label(row): tone for row, tone in zip(rows, tones, strict=True) if tone != "quiet"}
    if len(rows) > len(legend):
        legend[formatting.count(len(rows) - len(legend), "other task")] = "quiet"
    return [charts.side_by_side(drawn), charts.legend(legend)]


def _shared_counter(histories: list[list[Any]]) -> str | None:
    """Return the name of a counter, such as `step`, that every point has and that never decreases, or None."""
    names = {step[0] if step else None for points in histories for _, _, step in points}
    if len(names) != 1 or None in names:
        return None
    runs = [[step[1] for _, _, step in points] for points in histories]
    is_valid = all(abs(step) < 1e18 for run in runs for step in run) and all(run == sorted(run) for run in runs)
    return names.pop() if is_valid and any(len(set(run)) > 1 for run in runs) else None


def _short(value: float) -> str:
    """Format a number for an axis, as in 1.5k."""
    for size, suffix in ((1e12, None), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.5g}{suffix}" if suffix else f"{value:.3g}"
    return f"{value:.5g}"


def _clock(page: PageData) -> tuple[Callable[[str, float], float], float]:
    """Return a function that maps a start and a timestamp to seconds of running, and the total of those seconds.

    The waits between a start and its resume are left out.
    """
    spans: dict[str, tuple[float, float]] = {}
    for start, began, ended in itertools.chain(
        ((each.start, each.began, each.ended) for each in page.attempts),
        ((each.start, each.time - each.seconds, each.time) for each in page.readings),
    ):
        first, last = spans.get(start, (began, ended))
        spans[start] = min(first, began), max(last, ended)
    offsets, skipped, reached = {}, 0.0, 0.0
    for start in sorted(spans, key=spans.__getitem__):
        skipped += max(spans[start][0] - reached, 0)
        offsets[start], reached = skipped, max(reached, spans[start][1])
    return lambda start, moment: moment - offsets[start], reached - skipped


def _timeline(page: PageData, clock: Callable[[str, float], float], length: float) -> list[Html]:
    """Return a timeline of the attempts, with a lane for each place in which tasks ran."""
    labels = {row.status.task: _label(row) for row in page.sweep.rows}
    lanes: dict[str, list[charts.Span]] = {}
    tones: dict[str, str] = {}
    for task, start, place, began, ended, outcome in page.attempts:
        label = f"{labels.get(task, task)}: {outcome}, {formatting.duration(ended - began)}"
        tone = tones.setdefault(outcome, _TONES.get(outcome, "bad"))
        lanes.setdefault(place, []).append(charts.Span(clock(start, began), clock(start, ended), label, tone))
    if not lanes:
        return []
    names = sorted(lanes, key=lambda name: (len(name), name))
    left_out = len(names) - _MAX_LANES
    return [
        charts.timeline({name: lanes[name] for name in names[:_MAX_LANES]}, length, formatting.duration),
        charts.legend(tones),
        html.paragraph(f"{formatting.count(left_out, 'more lane')} not shown." if left_out > 0 else "", "quiet"),
    ]


def _gpu_use(page: PageData, clock: Callable[[str, float], float]) -> list[Html]:
    """Return charts and a table of GPU utilisation and memory, if there are enough samples."""
    by_gpu: dict[str, list[Reading]] = {}
    for each in page.readings:
        by_gpu.setdefault(each.gpu, []).append(each)
    if all(sum(each.samples for each in own) < MIN_SAMPLES for own in by_gpu.values()):
        return []
    tones = {name: f"c{at % 8}" for at, name in enumerate(itertools.islice(by_gpu, _MAX_GPU_CURVES))}

    def chart(title: str, value: Callable[[Reading], float], unit: str, top: float | None) -> Html:
        lines = []
        for name, tone in tones.items():
            points = [(clock(r.start, r.time), value(r) if r.samples else math.nan) for r in by_gpu[name]]
            lines.append(charts.Curve(name, points, tone))
        return charts.curves(title, lines, formatting.duration, lambda y: f"{y:.3g}{unit}", top, timed=True)

    drawn = [chart("Busy", lambda each: each.percent, "%", 100)]
    if top := max(each.capacity or each.megabytes for each in page.readings) / 1024:
        drawn.append(chart("Memory", lambda each: each.megabytes / 1024, " GB", top))
    rows = (
        [
            gpu.gpu,
            Cell(f"{gpu.percent:.0f}%", gpu.percent),
            *(Cell(f"{size / 1024:.1f} GB", size) if size else None for size in gpu[2:4]),
            Cell(formatting.duration(gpu.seconds), gpu.seconds),
        ]
        for gpu in (page.usage.gpus if page.usage else [])
    )
    header = ["GPU", "busy", "peak memory", "total memory", "sampled for"]
    return [charts.side_by_side(drawn), charts.legend(tones), html.table(header, rows)]


def _failures(page: PageData) -> list[Html]:
    """Return a chart of the causes of failure, and the diagnosis for each cause."""
    counts = [len(cause.get("tasks", [0])) for cause in page.causes]
    pairs = list(zip(page.causes, counts, strict=True))
    parts = [
        charts.bars([charts.Bar(c["cause"], n, formatting.count(n, "task"), "bad") for c, n in pairs if "tasks" in c])
    ]
    if 0 < sum(counts) < page.status.tasks.failed:
        sample = f"That is a sample of {sum(counts):,} of the {page.status.tasks.failed:,} tasks that failed."
        parts.append(html.paragraph(sample, "quiet"))
    for cause in page.causes:
        which = f"{cause['cause']}, as in task {cause['tasks'][0]}" if "tasks" in cause else cause["cause"]
        evidence = "\n".join(line["text"] for line in cause["evidence"])
        parts += [
            html.tag("p", html.tag("b", f"{which}: "), f"{cause['summary']} {cause['fix']}"),
            html.tag("pre", evidence) if evidence else Html(),
        ]
    return parts
