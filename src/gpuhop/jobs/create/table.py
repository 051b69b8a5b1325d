"""This module reads a table of parameters from CSV or TSV."""

import csv
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from ...config import text_files
from ...model import grid
from ...remote.system.errors import GpuhopError
from ...remote.system.files import dumps
from .table_rows import OddRows

_DELIMITERS = "\t;,|"
_HEADER_WITHIN_LINES = 50


class Table(NamedTuple):
    """A `Table` sums up the table that `convert` has read."""

    longest: dict[str, str]  # The columns in order, each with its longest value.
    rows: int
    unused: list[str]  # The columns that were left out or renamed, as the header has them.


def convert(path: str, argv: Sequence[str], rows: IO[bytes], warn: Callable[[str], None]) -> Table:
    """Write the table's rows to `rows`. The command's placeholders tell the header from a title above it."""
    where = text_files.label(path)
    lines = (
        text_files.decode(line) + "\n" for chunk in text_files.clean_chunks(path) for line in chunk.split(b"\n")[:-1]
    )
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    start, delimiter = _find_header(head, grid.placeholders(argv), where, ".tsv" in path.lower())
    if any(_has_content(line) for line in head[:start]):
        warn(f"{where}: the header is on line {start + 1}; the lines above it are not tasks")
    records = _records(itertools.chain(head[start:], lines), delimiter, start, where)
    _, header = next(records)
    header = list(map(text_files.to_native, header))
    named = [position for position, name in enumerate(header) if name]
    if len({header[position] for position in named}) < len(named):
        raise GpuhopError(f"{where}, line {start + 1}: two columns have the same name")
    if not named:
        raise GpuhopError(f"{where}, line {start + 1}: the header names no column")
    used = _used_columns(header, argv, where, warn)
    longest = dict.fromkeys(used.values(), "")
    # Before the named columns, pandas writes its index.
    may_hold_values = {*range(named[0]), *named}
    duplicates, odd_rows = _DuplicateRows(header, list(used), where), OddRows(header)
    total = 0
    has_warned = False
    for number, cells in records:
        cells = list(map(text_files.to_native, cells))
        if cells == header:
            raise GpuhopError(f"{where}, line {number}: the header is repeated. Remove that line")
        if len(cells) <= max(used) or any(cell for at, cell in enumerate(cells) if at not in may_hold_values):
            raise GpuhopError(
                f"{where}, line {number}: the values do not line up with the columns "
                f"{', '.join(filter(None, header))}. Each row needs one value a column; quote a value that holds "
                f"{delimiter!r}"
            )
        if len(used) < len(may_hold_values):
            duplicates.check(number, cells)
        odd_rows.add(number, cells)
        values = [cells[position] for position in used]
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
    for oddity in odd_rows.warnings():
        warn(f"{where}, {oddity}. It runs as a task; remove it if it is none")
    return Table(longest, total, [header[at] for at in sorted(may_hold_values) if header[at] != used.get(at)])


def _used_columns(header: list[str], argv: Sequence[str], where: str, warn: Callable[[str], None]) -> dict[int, str]:
    """Return the position of each column that the command uses, and its placeholder."""
    placeholders = grid.placeholders(argv)
    spare = {name.casefold(): name for name in grid.placeholders_without_dollar(argv) if name not in header}
    used = {}
    for position, name in enumerate(header):
        if name in placeholders:
            used[position] = name
        elif name.casefold() in spare:
            used[position] = spare.pop(name.casefold())
            warn(f"{where}: the column {name} fills {{{used[position]}}}")
    unused = [name for position, name in enumerate(header) if name and position not in used]
    if not used:
        raise GpuhopError("\n".join(grid.unused_parameter_message(name, placeholders, header) for name in unused))
    if unused:
        warn(f"{where}: the command does not use {', '.join(unused)}, so that is left out")
    return used


class _DuplicateRows:
    """This check refuses two rows that differ only in columns that the command does not use."""

    def __init__(self, header: list[str], used: list[int], where: str) -> None:
        self._header = header
        self._used = used
        self._where = where
        self._seen: dict[tuple[str, ...], tuple[int, list[str]]] = {}

    def check(self, number: int, cells: list[str]) -> None:
        first, earlier = self._seen.setdefault(tuple(cells[at] for at in self._used), (number, cells))
        pairs = enumerate(itertools.zip_longest(earlier, cells, fillvalue=""))
        if (at := next((at for at, (one, other) in pairs if one != other), None)) is not None:
            name = self._header[at]
            advice = f"Put {{{name}}} where its value goes" if name else "Name that column and use it"
            raise GpuhopError(
                f"{self._where}: lines {first} and {number} would run the same command, since it never uses "
                f"{name or 'the unnamed index'}. {advice}, or remove the column to repeat the task"
            )


def _has_content(line: str) -> bool:
    """Tell whether a line holds more than delimiters, and is not Excel's `sep=` line."""
    return bool(line.strip(_DELIMITERS + ' \n"')) and not re.match(r'"?sep=.', line, re.IGNORECASE)


def _find_header(head: list[str], placeholders: Collection[str], where: str, is_tsv: bool) -> tuple[int, str]:
    """Return the line index and the delimiter that yield the most placeholders, or else the first line's."""
    candidates = [number for number, line in enumerate(head) if _has_content(line)]
    if not candidates:
        raise GpuhopError(f"{where} is empty")

    wanted = set(map(str.casefold, placeholders))

    def fit(choice: tuple[int, str]) -> tuple[int, int, int]:
        number, delimiter = choice
        cells = [cell.strip().strip('"').strip() for cell in head[number].split(delimiter)]
        return len(wanted.intersection(map(str.casefold, cells))), -number, len(cells)

    # With one column nothing tells the delimiters apart, and the first of these wins.
    delimiters = _DELIMITERS if is_tsv else ",\t;|"
    return max(itertools.product(candidates, delimiters), key=fit)


def _records(lines: Iterable[str], delimiter: str, skipped: int, where: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not empty. `skipped` lines precede `lines`."""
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
