"""These functions render the HTML pages of `trace` and `trace diff`."""

from ..trace import summary
from ..trace import tables as trace_tables
from ..trace.diff import Difference
from ..trace.profile import Profile
from . import charts, html

_ROWS = 1000
_BARS = 10


def of_profile(title: str, profile: Profile) -> html.Html:
    gpu = profile.gpu
    parts = {
        "compute": (gpu.compute, "good"),
        "exposed communication": (gpu.exposed_comm, "warn"),
        "exposed copies": (gpu.exposed_memory, "warn"),
        "idle, loading data": (gpu.idle_for_data, "bad"),
        "otherwise idle": (gpu.idle - gpu.idle_for_data, "bad"),
    }
    bars = [
        charts.Bar(label, time, f"{trace_tables.time(time).text} ({trace_tables.share(time, gpu.span).text})", tone)
        for label, (time, tone) in parts.items()
        if time
    ]
    chart = html.section("The GPU's time", charts.bars(bars))
    return _page(title, summary.headline(profile), profile.warnings, chart, summary.tables(profile, _ROWS, _ROWS))


def of_difference(title: str, difference: Difference) -> html.Html:
    bars = [
        charts.Bar(
            trace_tables.name(each.name).text,
            each.delta,
            f"{trace_tables.time(each.delta, '+').text}, {each.status}",
            "bad" if each.delta > 0 else "good",
        )
        for each in difference.changes[:_BARS]
    ]
    chart = html.section("Largest changes", charts.bars(bars))
    return _page(title, difference.headline(), difference.warnings, chart, difference.tables(_ROWS))


def _page(
    title: str, headline: list[str], warnings: list[str], chart: html.Html, tables: list[trace_tables.Table]
) -> html.Html:
    return html.page(
        title,
        html.paragraph(headline[0], "lead"),
        *map(html.paragraph, headline[1:]),
        *(html.paragraph(f"Warning: {warning}", "warn") for warning in warnings),
        chart,
        *(html.section(table.title, _table(table)) for table in tables),
    )


def _table(table: trace_tables.Table) -> html.Html:
    """Render a table with its names in full, since a page is wide enough for them."""
    header = [column.capitalize().replace("Gpu", "GPU").replace("cpu", "CPU") for column in table.columns]
    rows = ([value if isinstance(value, str) else html.Cell(text, value) for text, value in row] for row in table.rows)
    return html.table(header, rows)
