"""This module reads a file of commands, one on each line."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

from ...config import text_files
from ...model import grid
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json, dumps
from . import shell_line

_TAKES_NO_NUMBER = re.compile(rb"\n(?=[ \t]*[#\n])|\\[ \t]*\n")
_CORES_PREFIX = re.compile(r"([0-9]{1,6}),\s*")


class Line(NamedTuple):
    """A `Line` is one command of the file, with its continuation lines."""

    command: str
    number: int  # In the file, for messages.
    launcher_id: int


class Counts(NamedTuple):
    """These are the numbers of tasks and of lines in a file."""

    tasks: int
    lines: int


def convert(path: str, file_format: str, spool: IO[bytes], rows: IO[bytes], warn: Callable[[str], None]) -> Counts:
    """Write the file's tasks to `rows`. `spool` is scratch space."""
    where = text_files.label(path)
    lines = _copy_and_count(text_files.clean_chunks(path), spool)
    spool.seek(0)
    tasks = 0
    has_warned = False
    for line in commands(map(os.fsdecode, spool), where):
        row: Json = {"line": line.command, "jid": line.launcher_id}
        if file_format == "pylauncher":
            row.update(_pylauncher(line, tasks, where))
        elif not tasks and (_CORES_PREFIX.match(line.command) or "PYL_ID" in line.command):
            warn(f"{where} looks like a pylauncher file. If it is one, add --format pylauncher")
        typed, row = row["line"], keeping_exit_code(row)
        if row["line"] != typed and not has_warned:
            has_warned = True
            warn(f"{where}, line {line.number}: a final & is dropped; gpuhop runs the lines side by side itself")
        if len(line.command) > grid.LONGEST_ARGUMENT // 8:
            grid.check_length([row.get("script") or row["line"]], f"the command at {where}, line {line.number},")
        rows.write(dumps(row))
        tasks += 1
    if not tasks:
        raise GpuhopError(f"{where} holds no commands: it is empty, or all comments")
    grid.check_total(tasks)
    return Counts(tasks, lines)


def keeping_exit_code(row: Json) -> Json:
    """Return the row in a form in which its program's failure cannot pass for a success."""
    line = shell_line.without_final_ampersand(row["line"])
    script = shell_line.with_exit_code_through_tee(line)
    return {**row, "line": line} if script == line else {**row, "line": line, "script": script}


def commands(lines: Iterable[str], where: str) -> Iterator[Line]:
    """Yield the file's commands, with continued lines joined, and without comments and empty lines."""
    launcher_id = 0
    unfinished: Line | None = None
    for number, raw in enumerate(lines, 1):
        line = raw.rstrip("\n")
        bare = line.strip()
        if bare:  # TACC's launcher numbers comments, but not empty lines.
            launcher_id += 1
        if bare.startswith("#") or not bare:
            if re.match(r"#DISBATCH\b", bare, re.IGNORECASE):
                raise GpuhopError(f"{where}, line {number}: #DISBATCH directives are not supported: {bare}")
            # An argument that is commented out, backslash and all, does not end its command.
            if unfinished and not bare.endswith("\\"):
                yield _finished(unfinished)
                unfinished = None
            continue
        if "PYL_MPIEXEC" in line:
            raise GpuhopError(f"{where}, line {number}: PYL_MPIEXEC is not supported. Start MPI in the command itself")
        if re.search(r"(^|\s)\\$", bare):
            line = line.rstrip()  # Spaces after the backslash cannot be seen, and are never meant.
        whole = Line(line.lstrip(), number, launcher_id)
        if unfinished:
            whole = unfinished._replace(command=f"{unfinished.command}\n{line}")
        backslashes = len(line) - len(line.rstrip("\\"))
        unfinished = whole if backslashes % 2 else None
        if not unfinished:
            yield (whole if whole.command.rstrip().endswith("\\") else whole._replace(command=whole.command.rstrip()))
        elif len(whole.command) > grid.LONGEST_ARGUMENT:
            grid.check_length([whole.command], f"the command at {where}, line {whole.number},")
    if unfinished:
        yield _finished(unfinished)


def _finished(line: Line) -> Line:
    """Return a command without its final backslash, which no line continues."""
    return line._replace(command=line.command[:-1].rstrip())


def _copy_and_count(chunks: Iterable[bytes], spool: IO[bytes]) -> int:
    """Copy the file to `spool`, and return its number of lines.

    A file with too many tasks is refused here, before the slow work of parsing it.
    """
    lines = least_tasks = 0
    for chunk in chunks:
        spool.write(chunk)
        newlines = chunk.count(b"\n")
        lines += newlines
        least_tasks += max(0, newlines - len(_TAKES_NO_NUMBER.findall(b"\n" + chunk)))
        grid.check_total(least_tasks)
    return lines


def _pylauncher(line: Line, task: int, where: str) -> dict[str, object]:
    """Return the row for a line in pylauncher's format, which may name its task number and its cores."""
    command = re.sub("PYL_ID|PYLTID", str(task), line.command)
    prefix = _CORES_PREFIX.match(command)
    if not prefix:
        return {"line": command}
    if not int(prefix[1]) or prefix.end() == len(command):
        raise GpuhopError(f"{where}, line {line.number}: expected a number of cores, a comma and a command")
    return {"line": command[prefix.end() :], "cores": int(prefix[1])}
