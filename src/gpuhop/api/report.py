"""A `Report` is what `Job.report` returns."""

import html
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

if TYPE_CHECKING:
    from ..features.report.report import Report as _Report

Row = dict[str, Any]

_ROWS_SHOWN = 30


class Report(Sequence[Row]):
    """A `Report` is a sequence of rows, each a dict with the columns of `gpuhop report --csv`.

    `best` is the row of the best task or setting, if there is one. `pandas.DataFrame` takes the report, or its `rows`.
    Parameters are text. In a notebook it shows as a table.
    """

    def __init__(self, rows: list[Row], best: Row | None, conclusions: list[str]) -> None:
        self.rows = rows
        self.best = best
        self._conclusions = conclusions

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        return self.rows[index]

    def __repr__(self) -> str:
        from ..ui import output

        return "\n".join([*output.table(self._cells()), *self._remarks()])

    def _repr_html_(self) -> str:
        header, *rows = self._cells()
        lines = [table_row("th", header), *(table_row("td", row) for row in rows)]
        return f"<table>{''.join(lines)}</table>" + "".join(f"<p>{html.escape(each)}</p>" for each in self._remarks())

    def _cells(self) -> list[list[str]]:
        columns = list(self.rows[0]) if self.rows else []
        return [columns, *([_text(row[name]) for name in columns] for row in self.rows[:_ROWS_SHOWN])]

    def _remarks(self) -> list[str]:
        more = len(self.rows) - _ROWS_SHOWN
        return ([f"and {more:,} more rows"] if more > 0 else []) + self._conclusions

    @classmethod
    def _of(cls, report: "_Report") -> "Report":
        from ..features.report import flat

        metrics = report.sweep.metrics
        names, *values = flat.table(report, metrics)
        rows = [dict(zip(map(str, names), each, strict=True)) for each in values]
        best = flat.position_of_best(report)
        return cls(rows, None if best is None else rows[best], report.conclusions())


def table_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _text(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
