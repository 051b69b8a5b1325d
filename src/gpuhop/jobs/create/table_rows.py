"""This module finds the rows of a table that are probably not meant as tasks."""

import math
import re
from collections.abc import Sequence

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d+)*\.?|\.\d+)(e[-+]?\d+)?%?", re.IGNORECASE)
_STANDS_FOR_A_NUMBER = re.compile(r"|none|null|nan|-?inf|auto|default|true|false", re.IGNORECASE)
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|avg|mean|all)\W*", re.IGNORECASE)
_SURELY_TOTAL = re.compile(r"((grand |sub)?totals?|summe|gesamt)\W*", re.IGNORECASE)

Row = tuple[int, Sequence[str]]  # Its line, and its cells.


class OddRows:
    """`OddRows` looks for units in the first row and totals in the last, in columns that otherwise hold numbers."""

    def __init__(self, header: Sequence[str]) -> None:
        self._header = header
        self._first: Row | None = None
        self._last: Row | None = None
        self._numbers = [0] * len(header)
        self._sums = [0.0] * len(header)
        self._has_text_between = [False] * len(header)

    def add(self, line: int, cells: Sequence[str]) -> None:
        if self._last:
            self._count(self._last[1], is_first=self._last is self._first)
        self._last = line, [*cells, *[""] * len(self._header)][: len(self._header)]
        self._first = self._first or self._last

    def warnings(self) -> list[str]:
        if self._first is None or self._last is None or self._first is self._last:
            return []
        columns = range(len(self._header))
        numeric = [at for at in columns if self._numbers[at] and not self._has_text_between[at] and self._header[at]]
        found = []
        for (line, cells), what in ((self._first, "units"), (self._last, "totals")):
            text = next((at for at in numeric if _is_text(cells[at])), None)
            if text is not None:
                detail = f"it has '{cells[text]}' among the numbers of {self._header[text]}"
                found.append(f"line {line} looks like a row of {what}: {detail}")
            elif what == "totals" and numeric and self._holds_totals(cells, numeric):
                found.append(f"line {line} looks like a row of totals")
        return found

    def _count(self, cells: Sequence[str], is_first: bool) -> None:
        """Add a row to each column's statistics. The last row is never added."""
        for at, cell in enumerate(cells):
            if _NUMBER.fullmatch(cell):
                self._numbers[at] += 1
                self._sums[at] += _value(cell)
            elif _is_text(cell) and not is_first:
                self._has_text_between[at] = True

    def _holds_totals(self, cells: Sequence[str], numeric: list[int]) -> bool:
        """Tell whether a row looks like a row of totals.

        A word such as `mean` may be a value too, so it counts only beside a column's sum or mean.
        """
        if any(map(_SURELY_TOTAL.fullmatch, cells)):
            return True
        is_labelled = any(
            _TOTAL.fullmatch(cell) or not cell for cell, name in zip(cells, self._header, strict=True) if name
        )
        is_labelled = is_labelled or bool(_TOTAL.fullmatch(cells[0]))
        sums = [
            (at, total)
            for at in numeric
            if self._numbers[at] > 1
            for total in (self._sums[at], self._sums[at] / self._numbers[at])
        ]
        return is_labelled and any(math.isclose(_value(cells[at]), total, rel_tol=1e-3) for at, total in sums)


def _is_text(cell: str) -> bool:
    return not (_NUMBER.fullmatch(cell) or _STANDS_FOR_A_NUMBER.fullmatch(cell))


def _value(cell: str) -> float:
    try:
        return float(cell.replace(",", ".").rstrip("%"))
    except ValueError:
        return math.nan
