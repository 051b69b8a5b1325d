"""These functions render the HTML page of a job."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...model.status import Status
from ...remote.system import formatting
from ...remote.system.files import Json
from . import charts, html, results_page
from .html import Cell, Html
from .results_page import TONES, Results
from .rows import Row
from .usage import MIN_SAMPLES, Reading, Usage

_MAX_LANES = 128
_MAX_GPU_CURVES = 32


class Attempt(NamedTuple):
    """An `Attempt` is one run of a task, as the timeline shows it."""

    task: int
    start: str
    place: str
    began: float
    ended: float
    outcome: str


class Activity(NamedTuple):
    """This is what a job's page shows beside its results."""

    status: Status
    usage: Usage | None
    readings: Sequence[Reading]
    attempts: Sequence[Attempt]
    causes: Sequence[Json]  # As `why` gives them.


def render(page: Activity, results: Results) -> Html:
    record = page.status.record
    submitted = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.created))
    clock, length = _clock(page)
    return html.page(
        f"{record.name} ({record.id})",
        html.paragraph(f"A {record.kind} on {record.target.name}, submitted {submitted}", "quiet"),
        html.figures(_figures(page)),
        *results_page.conclusions(results),
        *(html.paragraph(f"{text}.") for text in (page.usage.advice if page.usage else [])),
        *results_page.sections(results),
        html.section("Timeline", *_timeline(page, results.sweep.rows, clock, length)),
        html.section("GPU use", *_gpu_use(page, clock)),
        html.section("Failures", *_failures(page)),
    )


def _figures(page: Activity) -> list[tuple[str, str]]:
    """Return the label and the value of each headline figure."""
    status, usage = page.status, page.usage
    pairs = [("State", status.state), ("Succeeded", f"{status.tasks.succeeded:,} of {status.tasks.total:,}")]
    pairs += [(state.capitalize(), f"{number:,}") for state, number in status.tasks.others().items()]
    if status.seconds is not None:
        pairs.append(("Time", formatting.duration(status.seconds)))
    if usage:
        pairs.append(("GPUs busy", f"{usage.percent:.0f}%"))
    if status.cost is not None:
        pairs.append(("Cost", formatting.money(status.cost)))
    if usage and usage.idle_cost:
        pairs.append(("Of that, idle", formatting.money(usage.idle_cost)))
    return pairs


def _clock(page: Activity) -> tuple[Callable[[str, float], float], float]:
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


def _timeline(page: Activity, rows: Sequence[Row], clock: Callable[[str, float], float], length: float) -> list[Html]:
    """Return a timeline of the attempts, with a lane for each place in which tasks ran."""
    labels = {row.status.task: row.label for row in rows}
    lanes: dict[str, list[charts.Span]] = {}
    tones: dict[str, str] = {}
    for task, start, place, began, ended, outcome in page.attempts:
        label = f"{labels.get(task, task)}: {outcome}, {formatting.duration(ended - began)}"
        tone = tones.setdefault(outcome, TONES.get(outcome, "bad"))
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


def _gpu_use(page: Activity, clock: Callable[[str, float], float]) -> list[Html]:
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


def _failures(page: Activity) -> list[Html]:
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
