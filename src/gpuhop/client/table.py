"""Read a table of parameters from CSV or TSV."""

import csv
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import IO, NamedTuple

from ..formats.errors import GpuhopError
from ..formats.files import dumps
from ..model import grid
from . import text

_DELIMITERS = "\t;,|"
_HEADER_WITHIN_LINES = 50


class Table(NamedTuple):
    longest: dict[str, str]  # The columns in order, each with its longest value.
    rows: int


def convert(path: str, placeholders: Collection[str], rows: IO[bytes], warn: Callable[[str], None]) -> Table:
    """Write the table's rows to `rows`. The command's placeholders tell the header from a title above it."""
    where = text.label(path)
    lines = (text.decode(line) + "\n" for chunk in text.clean_chunks(path) for line in chunk.split(b"\n")[:-1])
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    start, delimiter = _find_header(head, placeholders, where, ".tsv" in path.lower())
    if any(_has_content(line) for line in head[:start]):
        warn(f"{where}: the header is on line {start + 1}; the lines above it are not tasks")
    records = _records(itertools.chain(head[start:], lines), delimiter, start, where)
    _, header = next(records)
    named = [position for position, name in enumerate(header) if name]
    longest = {text.to_native(header[position]): "" for position in named}
    if len(longest) < len(named):
        raise GpuhopError(f"{where}, line {start + 1}: two columns have the same name")
    total = 0
    has_warned = False
    for number, cells in records:
        if cells == header:
            raise GpuhopError(f"{where}, line {number}: the header is repeated. Remove that line")
        if len(cells) <= named[-1] or any(cell for at, cell in enumerate(cells) if at not in named):
            raise GpuhopError(
                f"{where}, line {number}: the values do not line up with the columns {', '.join(longest)}. "
                f"Each row needs one value a column; quote a value that holds {delimiter!r}"
            )
        values = [text.to_native(cells[position]) for position in named]
        for name, value in zip(longest, values, strict=True):
            if len(value) > len(longest[name]):
                longest[name] = value
            if not has_warned and delimiter != "," and re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", value):
                has_warned = True
                warn(f"{where}, line {number}: {name} is '{value}'. Values stay as typed, a decimal comma too")
        rows.write(dumps(values))
        total += 1
        grid.check_total(total)
    if not total:
        raise GpuhopError(f"{where} has a header and no rows")
    return Table(longest, total)


def _has_content(line: str) -> bool:
    return bool(line.strip(_DELIMITERS + ' \n"')) and not re.match(r'"?sep=.', line, re.IGNORECASE)


def _find_header(head: list[str], placeholders: Collection[str], where: str, is_tsv: bool) -> tuple[int, str]:
    """The line and delimiter that yield the most placeholders, or failing that the first line."""
    candidates = [number for number, line in enumerate(head) if _has_content(line)]
    if not candidates:
        raise GpuhopError(f"{where} is empty")

    def fit(choice: tuple[int, str]) -> tuple[int, int, int]:
        number, delimiter = choice
        cells = [cell.strip().strip('"').strip() for cell in head[number].split(delimiter)]
        return len(set(cells).intersection(placeholders)), -number, len(cells)

    # With one column nothing tells the delimiters apart, and the first of these wins.
    delimiters = _DELIMITERS if is_tsv else ",\t;|"
    return max(itertools.product(candidates, delimiters), key=fit)


def _records(lines: Iterable[str], delimiter: str, skipped: int, where: str) -> Iterator[tuple[int, list[str]]]:
    raw: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line
        raw.append("")

    csv.field_size_limit(2 * grid.LONGEST_ARGUMENT)
    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            number = skipped + reader.line_num
            if not raw[-1]:
                raise GpuhopError(f"{where}, line {number - len(raw) + 2}: a quote is never closed")
            source = "".join(raw)
            raw.clear()
            # Spaces are padding, unless they are inside quotes.
            cells = [cell if cell == cell.strip() or _quoted(cell) in source else cell.strip() for cell in cells]
            if any(cells):
                yield number, cells
    except csv.Error as error:
        raise GpuhopError(f"{where}, line {skipped + reader.line_num}: {error}") from None


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'
