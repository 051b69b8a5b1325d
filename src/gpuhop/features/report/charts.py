"""These functions draw bars, timelines, curves and dots. Their size is bounded by what can be seen, not by the data."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .html import Html, join, tag

_WIDTH, _HEIGHT = 1000, 100  # The coordinates of every drawing, which is stretched to fit.
_NARROWEST_SPAN = 2.0
_MAX_TICKS = 6
_LONGEST_TICK = 12
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)

Format = Callable[[float], str]


class Bar(NamedTuple):
    """A `Bar` is one row of a bar chart."""

    label: str
    value: float
    text: str  # The formatted value.
    tone: str = "c0"


class Span(NamedTuple):
    """A `Span` is one period on a timeline."""

    start: float
    end: float
    label: str  # The tooltip.
    tone: str = "c0"


class Curve(NamedTuple):
    """A `Curve` is one line of a line chart."""

    label: str
    points: Sequence[tuple[float, float]]  # A value that is not finite leaves a gap.
    tone: str = "c0"


class Dot(NamedTuple):
    """A `Dot` is one point of a scatter chart."""

    label: str
    x: str  # A number, or the name of a category.
    y: float
    tone: str = "c0"


def bars(rows: Sequence[Bar]) -> Html:
    """Return a horizontal bar chart."""
    longest = max((abs(row.value) for row in rows), default=0) or 1
    cells = (
        join(
            [
                tag("span", row.label, title=row.label),
                tag("div", tag("i", class_=row.tone, style=f"width:{abs(row.value) / longest:.2%}")),
                tag("span", row.text),
            ]
        )
        for row in rows
    )
    return tag("div", *cells, class_="bars") if rows else Html()


def legend(tones: Mapping[str, str]) -> Html:
    """Return a legend. `tones` maps each label to its tone."""
    return tag("p", *(tag("span", tag("i", class_=tone), label) for label, tone in tones.items()), class_="legend")


def timeline(lanes: Mapping[str, Iterable[Span]], length: float, unit: Format) -> Html:
    """Return a timeline from 0 to `length` seconds. Spans that overlap are stacked within their lane."""
    if not lanes or length <= 0:
        return Html()
    parts: list[str] = []
    for name, spans in lanes.items():
        rows = _stack(spans)
        boxes = (_box(span, at, length) for at, row in enumerate(rows) for span in _merge(row, length))
        height = min(max(22, 9 * len(rows)), 120)
        parts += [tag("span", name, title=name), _svg(boxes, len(rows) or 1, style=f"height:{height}px")]
    return tag("div", *parts, tag("span"), _axis(0, length, _time_ticks(length), unit, "left"), class_="timeline")


def curves(
    title: str,
    lines: Sequence[Curve],
    x_unit: Format,
    y_unit: Format,
    top: float | None = None,
    timed: bool = False,
    x_step: float = 0,
) -> Html:
    """Return a line chart, in which later lines are drawn over earlier ones.

    With `top`, the y axis runs from 0 to that value. With `timed`, x is in seconds. `x_step` sets its ticks.
    """
    finite = [(x, y) for line in lines for x, y in line.points if abs(y) < 1e300]
    if not finite:
        return Html()
    xs, ys = zip(*finite, strict=True)
    left, right = _range(0 if timed else min(xs), max(xs))
    low, high = _range(0, top) if top else _range(min(ys), max(ys))
    is_log = low > 0 and high / low > 1000
    scale: Callable[[float], float] = math.log10 if is_log else float
    low, high = scale(low), scale(high)

    def path(line: Curve) -> Html:
        steps = []
        for is_drawn, run in itertools.groupby(line.points, lambda point: abs(point[1]) < 1e300):
            if is_drawn:
                places = (((x - left) / (right - left), (high - scale(y)) / (high - low)) for x, y in run)
                steps.append("M" + " ".join(f"{x * _WIDTH:.0f},{y * _HEIGHT:.1f}" for x, y in places) + "h0")
        return tag("path", tag("title", line.label), d="".join(steps), class_=line.tone)

    caption = f"{title} (log scale)" if is_log else title
    y_ticks = [tick for tick in _ticks(low, high) if not is_log or tick == round(tick)]
    rules = "".join(f"M0,{(high - tick) / (high - low) * _HEIGHT:.1f}h{_WIDTH}" for tick in y_ticks)
    return tag(
        "figure",
        tag("figcaption", caption),
        _axis(low, high, y_ticks, lambda tick: y_unit(10**tick if is_log else tick), "bottom"),
        _svg([tag("path", d=rules, class_="rule"), *map(path, lines)], _HEIGHT),
        tag("span"),
        _axis(left, right, _time_ticks(right) if timed else _ticks(left, right, x_step), x_unit, "left"),
        class_="curves",
    )


def scatter(title: str, dots: Sequence[Dot], unit: Format) -> Html:
    """Return a scatter chart. Its x axis has categories, or numbers, which are on a log scale if they spread widely."""

    def draw(xs: Sequence[float], x_unit: Format, x_step: float) -> Html:
        lines = [Curve(dot.label, [(x, dot.y)], f"dot {dot.tone}") for dot, x in zip(dots, xs, strict=True)]
        return curves(title, lines, x_unit, unit, x_step=x_step)

    try:
        numbers = [float(dot.x) for dot in dots]
    except ValueError:
        numbers = [math.nan]
    if not all(abs(x) < 1e300 for x in numbers):
        categories = sorted({dot.x for dot in dots})
        places = [categories.index(dot.x) for dot in dots]
        return draw(places, lambda x: categories[round(x)][:_LONGEST_TICK], math.ceil(len(categories) / _MAX_TICKS))
    if min(numbers) > 0 and max(numbers) / 50 > min(numbers):
        powers = list(map(math.log10, numbers))
        return draw(powers, lambda x: f"{10**x:.3g}", math.ceil((max(powers) - min(powers)) / _MAX_TICKS))
    are_few_integers = all(x.is_integer() for x in numbers) and max(numbers) - min(numbers) < _MAX_TICKS
    return draw(numbers, unit, 1 if are_few_integers else 0)


def side_by_side(charts: Iterable[Html]) -> Html:
    drawn = list(filter(None, charts))
    return tag("div", *drawn, class_="charts") if drawn else Html()


def _svg(shapes: Iterable[Html], height: int, style: str = "") -> Html:
    return tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {height}", preserveAspectRatio="none", style=style)


def _stack(spans: Iterable[Span]) -> list[list[Span]]:
    """Arrange spans in rows, so that no two in a row overlap."""
    rows: list[list[Span]] = []
    for span in sorted(spans):
        row = next((row for row in rows if row[-1].end <= span.start), None)
        if row is None:
            rows.append([span])
        else:
            row.append(span)
    return rows


def _merge(row: list[Span], length: float) -> Iterator[Span]:
    """Yield a row's spans, merging those of one tone that are too narrow to tell apart.

    The rarest tone is drawn last, so that it stays visible.
    """
    grain = length * _NARROWEST_SPAN / _WIDTH
    groups: dict[tuple[str, int], list[Span]] = {}
    counts: dict[str, int] = {}
    for span in row:
        counts[span.tone] = counts.get(span.tone, 0) + 1
        if span.end - span.start >= grain:
            yield span
        else:
            groups.setdefault((span.tone, int(span.start / grain)), []).append(span)
    for first, *rest in sorted(groups.values(), key=lambda group: -counts[group[0].tone]):
        yield first._replace(end=rest[-1].end, label=f"{first.label}, and {len(rest):,} more") if rest else first


def _box(span: Span, row: int, length: float) -> Html:
    x, width = span.start / length * _WIDTH, (span.end - span.start) / length * _WIDTH
    width = width - 1 if width > 3 * _NARROWEST_SPAN else max(width, _NARROWEST_SPAN)
    place = {"x": f"{x:.1f}", "y": row + 0.06, "width": f"{width:.1f}", "height": 0.88}
    return tag("rect", tag("title", span.label), class_=span.tone, **place)


def _range(low: float, high: float) -> tuple[float, float]:
    """Return the limits of an axis, widened if they are equal or nearly so."""
    if high - low > max(abs(high) * 1e-9, 1e-300):
        return low, high
    margin = max(abs(high) / 10, 1e-9) if high else 1
    return low - margin, high + margin


def _ticks(low: float, high: float, step: float = 0) -> list[float]:
    """Return the multiples of `step` between the limits. By default, a round step is chosen."""
    least = (high - low) / _MAX_TICKS
    power = 10.0 ** math.floor(math.log10(least))
    step = step or next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
    return [n * step for n in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def _time_ticks(length: float) -> list[float]:
    """Return ticks at round durations, from 0 to `length` seconds."""
    if length < _MAX_TICKS:
        return _ticks(0, length)
    least = length / _MAX_TICKS
    return _ticks(0, length, next((s for s in _ROUND_SECONDS if s >= least), math.ceil(least / 86400) * 86400))


def _axis(low: float, high: float, ticks: list[float], unit: Format, side: str) -> Html:
    marks = (tag("span", unit(tick), style=f"{side}:{(tick - low) / (high - low):.2%}") for tick in ticks)
    return tag("div", *marks, class_=f"axis from-{side}")
