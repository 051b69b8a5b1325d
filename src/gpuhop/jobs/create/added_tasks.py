"""`find` works out which tasks `extend` adds to a sweep."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...model import distributions, grid
from ...model.options import Options
from ...model.spelling import suggestion
from ...remote.jobdir.tasks import Cell, TaskList, axis_size, axis_value, fill
from ...remote.search.space import Search, parse_search
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json, loads
from . import samples, sources

Cells = dict[str, Cell]
Warn = Callable[[str], None]


class Request(NamedTuple):
    """A request is what the flags of `extend` ask for. Files are read once, since one may be standard input."""

    lines: list[Json]
    table: list[Cells]
    axes: list[grid.Axis]
    space: samples.Space
    samples: int


class Added(NamedTuple):
    """These are the tasks to add."""

    rows: list[Json]
    skipped: int  # How many of those asked for the sweep has already.
    search: Search | None = None  # As it is after any new samples.


def read_request(description: Json, tasks: TaskList, flags: Options, warn: Warn) -> Request:
    """Read the flags and their files, and refuse what does not fit the tasks with that description."""
    if "format" in flags and "file" not in flags:
        raise GpuhopError("--format says how to read the file given to -f, and there is none")
    of_parameters = flags.keys() & {"param", "table", "samples"}
    if "lines" in description:
        if of_parameters or "file" not in flags:
            raise GpuhopError("this sweep runs the lines of a file, so it takes more of them: -f FILE")
        rows = sources.from_file(flags["file"], flags.get("format", "lines"), warn).rows
        assert rows
        rows.seek(0)
        return Request([loads(line) for line in rows], [], [], {}, 0)
    names = list(tasks.cells(0))
    if "file" in flags or not of_parameters:
        raise GpuhopError(
            f"this sweep has the parameters {', '.join(names)}. Give new values with -p or --table, or add --samples"
        )
    for axis in flags.get("param", []):
        if tasks.search and "samples" not in flags and distributions.is_distribution(axis.typed):
            raise GpuhopError(f"-p {axis.name}={axis.typed} needs --samples N, to say how many to draw")
    axes, space = samples.split(flags.get("param", []), "samples" in flags, warn)
    table = _read_table(flags["table"], names, warn) if "table" in flags else [{}]
    given = [*table[0], *space, *(axis.name for axis in axes)]
    for name in given:
        if name not in names:
            raise GpuhopError(
                f"the sweep has no parameter '{name}'.{suggestion(name, names)} It has: {', '.join(names)}"
            )
        if given.count(name) > 1:
            raise GpuhopError(f"the parameter '{name}' is given twice")
    for oddity in grid.likely_mistakes([], axes, names):
        warn(oddity)
    return Request([], table, axes, space, flags.get("samples", 0))


def find(description: Json, tasks: TaskList, total: int, request: Request) -> Added:
    """Return the requested tasks that are not among the sweep's `total`."""
    if request.lines:
        return _new_lines([tasks.row(number) for number in range(total)], request.lines)
    names, fixed = list(tasks.cells(0)), [*request.table[0], *(axis.name for axis in request.axes)]
    search, drawn = _next_samples(tasks.search, request, fixed)
    existing = [_known_cells(tasks, number) for number in range(total)]
    kept = [name for name in names if name not in fixed and name not in drawn[0]]
    others = list({_key(cells, kept): {name: cells[name] for name in kept} for cells in existing}.values())
    sizes = [len(drawn), len(request.table), len(others), *(axis_size(axis.values) for axis in request.axes)]
    grid.check_total(math.prod(sizes))
    known = {_key(cells, names) for cells in existing}
    rows = []
    for cells in _combinations([drawn, request.table, *map(_values, request.axes), others]):
        if _key(cells, names) not in known:
            known.add(_key(cells, names))
            rows.append({name: cells[name] for name in names})
    grid.check_total(total + len(rows))
    if rows:
        longest = {name: max((str(row[name]) for row in rows), key=len) for name in names}
        grid.check_length(fill(description["argv"], longest))
    return Added(rows, math.prod(sizes) - len(rows), search)


def _read_table(path: str, names: Sequence[str], warn: Warn) -> list[Cells]:
    from . import table

    with sources.scratch() as rows:
        columns = table.convert(path, [f"{{{name}}}" for name in names], rows, warn).longest
        rows.seek(0)
        return [dict(zip(columns, loads(line), strict=True)) for line in rows]


def _new_lines(existing: list[Json], wanted: list[Json]) -> Added:
    """Return the lines that the sweep lacks. One that is listed more often than the sweep has it is a repeat to run."""
    unmatched = Counter(row["line"] for row in existing)
    last_id = max(row["jid"] for row in existing)
    rows: list[Json] = []
    for row in wanted:
        unmatched[row["line"]] -= 1
        if unmatched[row["line"]] < 0:
            rows.append({**row, "jid": last_id + len(rows) + 1})
    grid.check_total(len(existing) + len(rows))
    return Added(rows, len(wanted) - len(rows))


def _next_samples(stored: Json | None, request: Request, fixed: Sequence[str]) -> tuple[Search | None, list[Cells]]:
    """Return the search after the requested samples, and their values. The parameters in `fixed` are not drawn."""
    if not request.samples:
        return None, [{}]
    grid.check_total(request.samples)
    former = parse_search(stored) if stored else samples.new_search(request.space, {"samples": 0})
    assert former
    search = former._replace(space={**former.space, **request.space}, samples=former.samples + request.samples)
    space = {name: each for name, each in search.space.items() if name not in fixed}
    if not space:
        raise GpuhopError("--samples has nothing to draw, since each distribution's parameter is given plain values")
    return search, list(samples.draw(search, space, former.samples))


def _known_cells(tasks: TaskList, number: int) -> Cells:
    """Return a task's parameters, with the values that have been proposed by now."""
    return {**tasks.cells(number), **tasks[number].parameters} if tasks.search else tasks.cells(number)


def _key(cells: Cells, names: Iterable[str]) -> tuple[Cell, ...]:
    return tuple(cells[name] for name in names)


def _values(axis: grid.Axis) -> list[Cells]:
    return [{axis.name: axis_value(axis.values, position)} for position in range(axis_size(axis.values))]


def _combinations(factors: Sequence[Sequence[Cells]]) -> Iterator[Cells]:
    for parts in itertools.product(*factors):
        yield {name: cell for part in parts for name, cell in part.items()}
