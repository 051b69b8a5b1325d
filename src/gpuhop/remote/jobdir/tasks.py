"""This module looks up a job's tasks by number, without holding them all in memory.

`Job.tasks` is `{"lines": N}`, for bash commands kept in `tasks.jsonl`, or `{"argv", "columns", "axes"}`,
for a command whose placeholders are filled from a row of `tasks.jsonl` and one value of each axis.
With `"is_literal"`, the parameters fill no placeholders.
"""

import re
from typing import IO, Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from ..system.errors import GpuhopError
from ..system.files import Json, loads
from . import paths, placeholders

_ROWS_PER_BOOKMARK = 256


class Task(NamedTuple):
    """A task is one command of a job, with its placeholders filled."""

    argv: List[str]
    parameters: Dict[str, str]
    launcher_id: int  # LAUNCHER_JID, which counts comment lines too.
    line: Optional[str] = None
    cores: Optional[int] = None
    script: Optional[str] = None  # What bash runs in place of the line, so that `tee` does not hide its exit code.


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

    def __init__(self, description: Json, open_rows: Callable[[], IO[bytes]]) -> None:
        self._description = description
        self._open_rows = open_rows
        self._axes = [
            (axis["name"], axis["values"], axis_size(axis["values"]), list in map(type, axis["values"]))
            for axis in description.get("axes", [])
        ]
        self._rows: Optional[IO[bytes]] = None
        self._bookmarks = [0]
        self._next_row = 0
        self._last_row = b""

    def __getitem__(self, number: int) -> Task:
        if "lines" in self._description:
            row = self.row(number)
            argv = ["bash", "-c", "--", row["line"]]
            return Task(argv, {}, row["jid"], row["line"], row.get("cores"), row.get("script"))
        chosen = []
        rest = number
        for name, values, size, has_ranges in reversed(self._axes):
            rest, position = divmod(rest, size)
            chosen.append((name, axis_value(values, position) if has_ranges else values[position]))
        columns = self._description.get("columns")
        parameters = dict(zip(columns, self.row(rest))) if columns else {}
        parameters.update(reversed(chosen))
        return Task(fill(self._description["argv"], self._placeholders(parameters)), parameters, number + 1)

    def _placeholders(self, parameters: Dict[str, str]) -> Dict[str, str]:
        return {} if self._description.get("is_literal") else parameters

    def command(self, number: int, task: Task, folder: str, job_id: str) -> List[str]:
        """Return what is run for a task of the job in that folder, with gpuhop's own placeholders filled too."""
        template = self._description.get("argv") or [*task.argv[:-1], task.script or task.argv[-1]]
        if not any(placeholders.PREFIX in word for word in template):
            return template if task.line else task.argv
        values = placeholders.values(folder, job_id, number, task.parameters)
        if task.line:
            return fill(template, placeholders.for_bash(values))
        return fill(template, {**values, **self._placeholders(task.parameters)})

    def row(self, index: int) -> Any:
        """Return a row of `tasks.jsonl` as it is stored."""
        if self._rows is None:
            self._rows = self._open_rows()
        if index < self._next_row - 1:
            bookmark = index // _ROWS_PER_BOOKMARK
            self._rows.seek(self._bookmarks[bookmark])
            self._next_row = bookmark * _ROWS_PER_BOOKMARK
        while self._next_row <= index:
            if self._next_row == len(self._bookmarks) * _ROWS_PER_BOOKMARK:
                self._bookmarks.append(self._rows.tell())
            self._last_row = self._rows.readline()
            self._next_row += 1
        try:
            return loads(self._last_row)
        except ValueError:
            raise GpuhopError(f"the job's {paths.TASKS} is damaged at line {index + 1}. Submit it again") from None

    def close(self) -> None:
        if self._rows is not None:
            self._rows.close()
