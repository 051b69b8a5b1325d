"""This module formats a trace's summary, for `trace` and for the end of a profiled job."""

from ..features.trace import summary
from ..features.trace.profile import load
from ..features.trace.tables import Table
from . import output


def summary_lines(folder_or_file: str) -> list[str]:
    """Return the bottleneck and a short summary, safe to print. Raise GpuhopError if there is no trace to read."""
    profile = load(folder_or_file)
    tables = [table for table in summary.tables(profile, 3) if table.title in ("GPUs", "Kernels", "Operators")]
    warnings = [f"warning: {warning}" for warning in profile.warnings]
    return as_lines(summary.headline(profile) + warnings, tables)


def as_lines(headline: list[str], tables: list[Table]) -> list[str]:
    lines = list(map(output.one_line, headline))
    for table in tables:
        rows = [[output.one_line(cell.text) for cell in row] for row in table.rows]
        lines += ["", *output.table([table.columns, *rows])]
    return lines
