"""These functions write a sweep as CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable

from ...remote.system.files import json_number
from .sweep import Value

_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)


def line(values: Iterable[Value]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerow(map(_cell, values))
    return buffer.getvalue().removesuffix("\r\n")


def _cell(value: Value) -> str:
    """Return a value as text, with an apostrophe before anything that a spreadsheet would run as a formula."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else str(json_number(value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
