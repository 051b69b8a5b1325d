"""These read the tables that a log may hold: those with a header, and those with a name and a value in each row."""

import re
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple, Union

from . import fields, names, shapes
from .fields import Field
from .shapes import MARKER, Value

_RULE = r"[|\u2502\u2503\u2551]"
_LOGGER_PREFIX = re.compile(
    rf".*(?:\b(?:INFO|DEBUG)\b\]?(?: -|:(?:\w+:)?)?|copypaste:|{MARKER}:{MARKER}(?: [\w.]+)?\]:?)"
)
_NUMBER = re.compile(
    rf"([-+]?\.?{MARKER}|[-+]?(?:nan|inf))(?:/{MARKER}|[ ]?%|[GMs]|[ ]?(?:\u00b1|\+/?-)[ ]?{MARKER})?", re.I
)
_COLUMN = re.compile(rf"[^\W\d][^:=\"'{MARKER[1:-1]}]*(?::0?\.\d+)?|#")
_SUMMARY_ROW = re.compile(r"all|total|overall|mean|average|avg", re.IGNORECASE)
_ONE_OF_MANY = re.compile(r"class(es)?|category|label|id", re.IGNORECASE)
_LINES_BETWEEN_ROWS = 50
_LONGEST_PREFIX = 120

Cell = Union[str, Value]


class Row(NamedTuple):
    """A row is a line that may be part of a table."""

    cells: Tuple[Cell, ...]
    has_rules: bool
    is_header: bool
    is_indented: bool = False  # Whether its first cell is, as under one of Stable-Baselines3's headings.


def row_of(shape: str) -> Optional[Row]:
    """Split a shape into cells, or return None if it can be no row of a table."""
    prefix = _LOGGER_PREFIX.match(shape, 0, _LONGEST_PREFIX)
    text = shape[prefix.end() if prefix else 0 :].strip().rstrip(":")
    has_rules = bool(re.search(_RULE, text))
    if has_rules:
        texts = re.split(_RULE, re.sub(rf"\A{_RULE}|{_RULE}\Z", "", text))
    elif "," in text and " " not in text.replace(", ", ""):
        texts = text.split(",")
    else:
        texts = _split_at_spaces(text)
    cells = tuple(_cell(each.strip()) for each in texts)
    if len(cells) < 2:
        return None
    is_header = all(isinstance(cell, str) and (not cell or _COLUMN.fullmatch(cell)) for cell in cells)
    is_header = is_header and any(_marks_a_header(str(cell)) for cell in cells)
    # Words with one space between them are more often a sentence.
    is_header = is_header and (texts != text.split(" ") or all(map(names.is_known, texts)))
    if is_header or has_rules or 2 * sum(isinstance(cell, Value) for cell in cells) >= len(cells):
        return Row(cells, has_rules, is_header, texts[0].startswith("  "))
    return None


class Tables:
    """This remembers the last headers of a log, and names the numbers in the rows below them."""

    def __init__(self) -> None:
        self._headers: Dict[int, Tuple[List[str], int]] = {}  # By width: the columns, and the line of the last row.
        self._section = ""

    def read(self, row: Row, line_number: int) -> Optional[List[Field]]:
        """Return the metrics of a row, or None if it belongs to no table."""
        cells = row.cells
        if row.has_rules and len(cells) == 2 and isinstance(cells[0], str) and cells[0].endswith("/") and not cells[1]:
            self._section = cells[0]
            return []
        if row.is_header:
            self._headers[len(cells)] = _column_names(cells), line_number
            return []
        if 2 * sum(isinstance(cell, Value) for cell in cells) < len(cells):
            return None
        report = self._columns(4, line_number)
        if report and report[-2:] == ["f1-score", "support"] and len(cells) in (3, 5):
            self._headers[4] = report, line_number
            return _of_classification_report(report, cells)
        columns = self._columns(len(cells), line_number)
        # A line such as "loss 0.5" has a name of its own.
        has_own_names = not row.has_rules and any(isinstance(cell, str) and names.is_known(cell) for cell in cells)
        if columns and not (has_own_names and not any(map(_is_split, columns))):
            self._headers[len(cells)] = columns, line_number
            return _under_header(columns, cells)
        if row.has_rules and len(cells) == 2 and isinstance(cells[0], str) and isinstance(cells[1], Value):
            name = self._section + cells[0] if row.is_indented else cells[0]
            return [(name, cells[1])] if _COLUMN.fullmatch(cells[0]) and len(name) <= names.LONGEST else None
        return None

    def _columns(self, width: int, line_number: int) -> Optional[List[str]]:
        columns, last_used = self._headers.get(width, (None, 0))
        return columns if line_number - last_used <= _LINES_BETWEEN_ROWS else None


def _split_at_spaces(text: str) -> List[str]:
    """Split at wide gaps and between numbers, or where there are no wide gaps, at every space."""
    if not re.search(r"\t|  ", text):
        return text.split(" ")
    cells = re.split(rf"\s{{2,}}|\t|(?<={MARKER}) (?=[-+]?{MARKER})", text)
    # Long names fill their columns, which leaves one space between them.
    return [
        part for cell in cells for part in (cell.split(" ") if all(map(names.is_result, cell.split(" "))) else [cell])
    ]


def _cell(text: str) -> Cell:
    number = _NUMBER.fullmatch(text)
    return shapes.value_of(number[1]) if number else text


def _is_split(text: str) -> bool:
    return bool(re.fullmatch(names.SPLIT, text, re.IGNORECASE))


def _marks_a_header(text: str) -> bool:
    return names.is_result(text) or _is_split(text) or bool(names.counter_kind(text))


def _column_names(cells: Sequence[Cell]) -> List[str]:
    """Return the names in a header. Ultralytics groups columns, as in `Box(P R mAP50) Mask(P R mAP50)`."""
    columns: List[str] = []
    group = ""
    for text in map(str, cells):
        if "(" in text and ")" not in text:
            group, _, text = text.partition("(")
        name = text.rstrip(")") if "(" not in text else text
        columns.append(f"{group} {name}".strip() if name in columns else name)
    return columns


def _under_header(columns: List[str], cells: Sequence[Cell]) -> List[Field]:
    """Return the metrics of a row. One that is about a single class or model has none."""
    values = [(name, cell) for name, cell in zip(columns, cells) if name and isinstance(cell, Value)]
    label = cells[0]
    if isinstance(label, Value):
        if _ONE_OF_MANY.fullmatch(columns[0]):
            return []
        split = next((cell for cell in cells if isinstance(cell, str) and _is_split(cell)), None)
        return [(fields.under_heading(name, split) or name, value) for name, value in values]
    if _SUMMARY_ROW.fullmatch(label) or not label:
        return values
    if _is_split(label):
        return [(f"{label} {name}", value) for name, value in values]
    if not _COLUMN.fullmatch(label) or not (names.is_known(label) or "metric" in columns[0].lower()):
        return values if re.match(MARKER, label) else []  # It may begin with the time of day.
    return [(f"{name} {label}" if len(values) > 1 or _is_split(name) else label, value) for name, value in values]


def _of_classification_report(columns: List[str], cells: Sequence[Cell]) -> List[Field]:
    """Return the totals in a row of scikit-learn's report, whose first column has no name."""
    label, *values = cells
    if label == "accuracy" and isinstance(values[0], Value):
        return [("accuracy", values[0])]
    if isinstance(label, str) and "avg" in label:
        return [(f"{label} {name}", value) for name, value in zip(columns[:-1], values) if isinstance(value, Value)]
    return []
