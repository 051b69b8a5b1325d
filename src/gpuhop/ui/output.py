"""These functions print. What was asked for goes to stdout, and messages go to stderr."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Sequence

from ..remote.jobdir.tasks import Task


def say(message: str) -> None:
    """Print a message to stderr, after `gpuhop: `."""
    write_error(_encode(f"gpuhop: {message}\n"))


def warn(message: str) -> None:
    say(f"warning: {message}")


def write(data: bytes) -> None:
    """Write bytes to stdout, and flush."""
    sys.stdout.buffer.write(data)
    sys.stdout.flush()


def write_error(data: bytes) -> None:
    """Write bytes to stderr, and flush. In a notebook, or where stderr takes only text, decode them first."""
    if hasattr(sys.stderr, "buffer") and not is_in_notebook():
        sys.stderr.buffer.write(data)
    else:
        sys.stderr.write(data.decode(errors="replace"))
    sys.stderr.flush()


def is_in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def show(lines: Iterable[str]) -> None:
    """Print lines to stdout."""
    for line in lines:
        sys.stdout.buffer.write(_encode(line + "\n"))
    sys.stdout.flush()


def show_json(value: object) -> None:
    show([json.dumps(value)])


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the rows as lines with aligned columns. On a terminal, lines are cut to its width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "".join(f"{{:<{width + 2}}}" for width in widths[:-1]) + "{}"
    lines = [layout.format(*row).rstrip() for row in rows]
    columns = os.get_terminal_size().columns if sys.stdout.isatty() else 0
    return [shorten(line, columns) for line in lines] if columns > 40 else lines


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def one_line(text: str) -> str:
    """Return text that is safe to put in a table: it has no line breaks and no terminal control characters."""
    if text.isprintable():
        return text
    text = _encode(text).decode(errors="replace")
    return "".join(char if char.isprintable() else _replacement(char) for char in text)


def _replacement(unprintable: str) -> str:
    return " " if unprintable.isspace() else "?"


def plain(text: str) -> str:
    """Return text without terminal control characters, as `one_line` does, but keep its line breaks."""
    return "\n".join(map(one_line, text.split("\n")))


def command_line(task: Task) -> str:
    return one_line(shlex.join(task.argv) if task.line is None else task.line.replace("\\\n", ""))


def task_label(task: Task) -> str:
    """Return a task's parameters, or if it has none, its command, on one line."""
    if task.parameters:
        return one_line(" ".join(f"{name}={value}" for name, value in task.parameters.items()))
    return command_line(task)


def _encode(text: str) -> bytes:
    try:
        return os.fsencode(text)
    except UnicodeError:
        return text.encode(errors="replace")
