"""The pages of `trace` and `trace diff`."""

from ..profiling import summary, words
from ..profiling.diff import Difference
from ..profiling.profile import Profile
from . import charts, page

_ROWS = 1000
_BARS = 10


def of_profile(title: str, profile: Profile) -> page.Html:
    gpu = profile.gpu
    parts = {
        "compute": (gpu.compute, "good"),
        "exposed communication": (gpu.exposed_comm, "warn"),
        "exposed copies": (gpu.exposed_memory, "warn"),
        "idle, loading data": (gpu.idle_for_data, "bad"),
        "otherwise idle": (gpu.idle - gpu.idle_for_data, "bad"),
    }
    bars = [
        charts.Bar(label, time, f"{words.time(time).text} ({words.share(time, gpu.span).text})", tone)
        for label, (time, tone) in parts.items()
        if time
    ]
    chart = page.section("The GPU's time", charts.bars(bars))
    return _page(title, summary.headline(profile), profile.warnings, chart, summary.tables(profile, _ROWS, _ROWS))


def of_difference(title: str, difference: Difference) -> page.Html:
    bars = [
        charts.Bar(
            words.name(each.name).text,
            each.delta,
            f"{words.time(each.delta, '+').text}, {each.status}",
            "bad" if each.delta > 0 else "good",
        )
        for each in difference.changes[:_BARS]
    ]
    chart = page.section("Largest changes", charts.bars(bars))
    return _page(title, difference.headline(), difference.warnings, chart, difference.tables(_ROWS))


def _page(
    title: str, headline: list[str], warnings: list[str], chart: page.Html, tables: list[words.Table]
) -> page.Html:
    return page.page(
        title,
        page.paragraph(headline[0], "lead"),
        *map(page.paragraph, headline[1:]),
        *(page.paragraph(f"Warning: {warning}", "warn") for warning in warnings),
        chart,
        *(page.section(table.title, _table(table)) for table in tables),
    )


def _table(table: words.Table) -> page.Html:
    """A page has room for whole names."""
    header = [column.capitalize().replace("Gpu", "GPU").replace("cpu", "CPU") for column in table.columns]
    rows = ([value if isinstance(value, str) else page.Cell(text, value) for text, value in row] for row in table.rows)
    return page.table(header, rows)
