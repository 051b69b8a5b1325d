"""This module looks up a job's tasks by number, without holding them all in memory.

`Job.tasks` is `{"lines": N}`, for bash commands kept in `tasks.jsonl`, or `{"argv", "columns", "axes"}`,
for a command whose placeholders are filled from a row of `tasks.jsonl` and one value of each axis.
With `"is_literal"`, the parameters fill no placeholders. `"search"` is the `Search` that drew some of the columns, and
`"wandb"` marks a command that may have the macros of a W&B sweep file. With `"calls"`, each task is a call of a
Python function, and its parameters are in the journal.

A task that was added later has a row in the file of its change: a line as above, or all its parameters by name.
"""

import functools
import re
from typing import IO, Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple, Union

from ..system.errors import GpuhopError
from ..system.files import Json, loads
from . import paths, placeholders, wandb_command
from .changes import Change

_ROWS_PER_BOOKMARK = 256

Cell = Union[str, int]  # A parameter's value, or the number of the sample whose proposal will give it.


class Task(NamedTuple):
    """A task is one command of a job, with its placeholders filled."""

    argv: List[str]
    parameters: Dict[str, str]
    launcher_id: int  # LAUNCHER_JID, which counts comment lines too.
    line: Optional[str] = None
    cores: Optional[int] = None
    script: Optional[str] = None  # What bash runs in place of the line, so that `tee` does not hide its exit code.
    awaited_sample: Optional[int] = None  # The sample that must be proposed before it has all its parameters.


def axis_size(values: Sequence[Any]) -> int:
    """Return the number of values of an axis. `values` holds strings and `[first, last, width]` ranges."""
    return sum(1 if isinstance(item, str) else abs(item[1] - item[0]) + 1 for item in values)


def axis_value(values: Sequence[Any], position: int) -> str:
    """Return the value at that position of an axis, without expanding its ranges."""
    for item in values:
        size = axis_size([item])
        if position >= size:
            position -= size
        elif isinstance(item, str):
            return item
        else:
            first, last, width = item
            return str(first + position if first <= last else first - position).zfill(width)
    raise IndexError(position)


def fill(argv: Sequence[str], parameters: Dict[str, str]) -> List[str]:
    """Replace each `{NAME}` once, so that a value which looks like a placeholder stays as it is."""
    return [re.sub(r"\{([^{}]+)\}", lambda m: parameters.get(m.group(1), m.group(0)), word) for word in argv]


class TaskList:
    """A task list builds each task on demand. It is quickest when tasks are asked for in order."""

    def __init__(
        self,
        description: Json,
        open_file: Callable[[str], IO[bytes]],
        proposals: Mapping[int, Mapping[str, str]] = {},
    ) -> None:
        """`open_file` takes a name in the job folder. `proposals` are the ledger's, and may grow."""
        self._description = description
        self._open_file = open_file
        self._proposals = proposals
        self._axes = [
            (axis["name"], axis["values"], axis_size(axis["values"]), list in map(type, axis["values"]))
            for axis in description.get("axes", [])
        ]
        self._rows = _Rows(paths.TASKS, open_file)
        self._added: List[Tuple[range, _Rows]] = []
        self.search: Optional[Json] = description.get("search")

    def add(self, change: Change) -> None:
        """Take in the tasks of the job's next change."""
        if change.added:
            self._added.append((change.added_tasks, _Rows(paths.change(change.number), self._open_file)))
        self.search = change.search or self.search

    def __getitem__(self, number: int) -> Task:
        if "lines" in self._description:
            row = self.row(number)
            argv = ["bash", "-c", "--", row["line"]]
            return Task(argv, {}, row["jid"], row["line"], row.get("cores"), row.get("script"))
        parameters: Dict[str, str] = {}
        awaited = None
        for name, cell in self.cells(number).items():
            if isinstance(cell, str):
                parameters[name] = cell
            elif cell in self._proposals:
                parameters[name] = self._proposals[cell][name]
            else:
                awaited = cell
        argv = self._fill(self._description["argv"], parameters, {})
        return Task(argv, parameters, number + 1, awaited_sample=awaited)

    def cells(self, number: int) -> Dict[str, Cell]:
        """Return a task's parameters as they are stored."""
        if "calls" in self._description:
            return dict(self._proposals.get(number, {"call": str(number)}))
        if self._added and number >= self._added[0][0].start:
            return dict(self.row(number))
        chosen = []
        rest = number
        for name, values, size, has_ranges in reversed(self._axes):
            rest, position = divmod(rest, size)
            chosen.append((name, axis_value(values, position) if has_ranges else values[position]))
        columns = self._description.get("columns")
        cells = dict(zip(columns, self._rows[rest])) if columns else {}
        cells.update(reversed(chosen))
        return cells

    def command(self, number: int, task: Task, folder: str, job_id: str) -> List[str]:
        """Return what is run for a task of the job in that folder, with gpuhop's own placeholders filled too."""
        template = self._description.get("argv") or [*task.argv[:-1], task.script or task.argv[-1]]
        if not any(placeholders.PREFIX in word for word in template):
            return template if task.line else task.argv
        values = placeholders.values(folder, job_id, number, task.parameters)
        if task.line:
            return fill(template, placeholders.for_bash(values))
        return self._fill(template, task.parameters, values)

    def _fill(self, template: Sequence[str], parameters: Dict[str, str], own: Dict[str, str]) -> List[str]:
        """Return a command with the parameters, and gpuhop's `own` values, in place of their placeholders."""
        values = own if self._description.get("is_literal") else {**own, **parameters}
        if "wandb" not in self._description:
            return fill(template, values)
        config = wandb_command.config(self._description["wandb"], parameters)
        return wandb_command.expand(template, config, functools.partial(fill, parameters=values))

    def row(self, number: int) -> Any:
        """Return the row of a task that is a line, or that was added."""
        for tasks, rows in self._added:
            if number in tasks:
                return rows[number - tasks.start + 1]  # The change's header comes first.
        return self._rows[number]


class _Rows:
    """This reads the JSON lines of a file of the job folder by their index."""

    def __init__(self, name: str, open_file: Callable[[str], IO[bytes]]) -> None:
        self._name = name
        self._open_file = open_file
        self._file: Optional[IO[bytes]] = None
        self._bookmarks = [0]
        self._next_row = 0
        self._last_row = b""

    def __getitem__(self, index: int) -> Any:
        if self._file is None:
            self._file = self._open_file(self._name)
        if index < self._next_row - 1:
            bookmark = index // _ROWS_PER_BOOKMARK
            self._file.seek(self._bookmarks[bookmark])
            self._next_row = bookmark * _ROWS_PER_BOOKMARK
        while self._next_row <= index:
            if self._next_row == len(self._bookmarks) * _ROWS_PER_BOOKMARK:
                self._bookmarks.append(self._file.tell())
            self._last_row = self._file.readline()
            self._next_row += 1
        try:
            return loads(self._last_row)
        except ValueError:
            raise GpuhopError(f"the job's {self._name} is damaged at line {index + 1}. Submit it again") from None
