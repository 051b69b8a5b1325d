"""These functions format figures as the cells of tables, which both the terminal and the HTML page show."""

import re
from typing import NamedTuple

_UNITS = ((1e9, "s"), (1e6, "ms"), (1e3, "us"))
_NOISE = re.compile(r"^void |\(anonymous namespace\)::|at::native::")


class Cell(NamedTuple):
    """A `Cell` is a value and its text for display."""

    text: str
    value: float | str  # The sort key. For a shortened name, it is the whole name.


class Table(NamedTuple):
    """A `Table` is rows of cells under a title and column headings."""

    title: str
    columns: list[str]
    rows: list[list[Cell]]


def microseconds(nanoseconds: float) -> int | float:
    """Convert nanoseconds to microseconds for JSON, as an integer where that is exact."""
    whole = round(nanoseconds)
    return whole / 1000 if whole % 1000 else whole // 1000


def time(nanoseconds: float, sign: str = "") -> Cell:
    """Format a duration with about three digits, in a suitable unit. `sign` is a format sign, such as "+"."""
    fallback = (1, "ns") if nanoseconds else (1e3, "us")
    size, unit = next((pair for pair in _UNITS if abs(nanoseconds) >= pair[0]), fallback)
    value = nanoseconds / size
    if abs(value) >= 99.95 or not value:
        digits = 0
    elif abs(value) >= 9.995:
        digits = 1
    else:
        digits = 2
    return Cell(f"{value:{sign},.{digits}f} {unit}", nanoseconds)


def share(part: float, whole: float, sign: str = "") -> Cell:
    """Format `part` as a percentage of `whole`."""
    percent = 100 * part / whole if whole else 0
    digits = 1 if 0 < abs(percent) < 9.95 else 0
    return Cell(f"{percent:{sign}.{digits}f}%", percent)


def number(value: float) -> Cell:
    return Cell(f"{value:,.0f}" if value == round(value) else f"{value:,.1f}", value)


def name(text: str, width: int = 80) -> Cell:
    """Shorten a name to `width`. A path keeps its end and a kernel's signature its start, since they differ there."""
    short = _NOISE.sub("", text) or "(no name)"
    if len(short) > width:
        is_path = "/" in short and "<" not in short
        short = "..." + short[3 - width :] if is_path else short[: width - 3] + "..."
    return Cell(short, text)
