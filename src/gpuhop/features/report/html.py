"""These functions build a self-contained HTML page. Any `str` is escaped, and only an `Html` is markup.

    write(path, page("Title", paragraph("..."), section("Kernels", table(["Name", "Time"], rows))))

`charts.py` has bars, timelines and curves.
"""

import base64
import hashlib
import html
import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import NamedTuple

from ...remote.system import files
from ...remote.system.errors import GpuhopError

_ROWS_AT_FIRST = 50
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Html(str):
    """An `Html` string is markup, which is not escaped again."""


class Cell(NamedTuple):
    """A `Cell` is the text of a table's cell, with an optional sort key and colour."""

    text: str
    key: float | None = None  # What it sorts by, where that is not its text.
    tone: str = ""  # "good", "bad", "warn", "quiet", or "c0" to "c7".


Value = Cell | str | float | None


def tag(name: str, *children: str, **attributes: object) -> Html:
    """Return an element. `class_` becomes `class`, `data_x` becomes `data-x`, and an empty attribute is left out."""
    pairs = ((key.rstrip("_").replace("_", "-"), str(value)) for key, value in attributes.items())
    opening = name + "".join(f' {key}="{_escape(value)}"' for key, value in pairs if value)
    return Html(f"<{opening}>{join(children)}</{name}>")


def join(parts: Iterable[str]) -> Html:
    """Concatenate the parts, escaping those that are not `Html`."""
    return Html("".join(part if isinstance(part, Html) else _escape(part) for part in parts))


def page(title: str, *parts: str) -> Html:
    """Return a whole document, with its style sheet and script inline."""
    style, script = (resources.files(__package__).joinpath(name).read_text() for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'"
    return Html(
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"{tag('title', title)}<style>{style}</style></head>\n"
        f"<body>{tag('main', tag('h1', title), *parts)}<script>{script}</script></body></html>\n"
    )


def section(title: str, *parts: str) -> Html:
    """Return a section under a heading, or nothing if it has no content."""
    return tag("section", tag("h2", title), *parts) if any(parts) else Html()


def paragraph(text: str, tone: str = "") -> Html:
    """Return a paragraph, or nothing if the text is empty. The tone "lead" highlights it, as for a conclusion."""
    return tag("p", text, class_=tone) if text else Html()


def figures(pairs: Iterable[tuple[str, str]]) -> Html:
    """Return a row of headline figures, each a label and a value."""
    return tag("dl", *(tag("div", tag("dt", label), tag("dd", value)) for label, value in pairs), class_="figures")


def table(header: Sequence[str], rows: Iterable[Sequence[Value]]) -> Html:
    """Return a table that can be filtered, and sorted by any column.

    All rows are embedded as JSON, and only the first screenful is laid out.
    """
    cells = [[_cell(value) for value in row] for row in rows]
    if not cells:
        return Html()
    aligns = ["number" if any(row[at].key is not None for row in cells) else "" for at in range(len(header))]
    heads = (tag("th", tag("button", name), class_=align) for name, align in zip(header, aligns, strict=True))
    first = (
        tag("tr", *(tag("td", c.text, class_=f"{a} {c.tone}".strip()) for c, a in zip(row, aligns, strict=True)))
        for row in cells[:_ROWS_AT_FIRST]
    )
    data = json.dumps([[_packed(cell) for cell in row] for row in cells], separators=(",", ":"))
    rest = len(cells) - _ROWS_AT_FIRST
    return tag(
        "div",
        tag("div", tag("table", tag("thead", tag("tr", *heads)), tag("tbody", *first)), class_="scroll"),
        tag("noscript", f"{rest:,} more rows need JavaScript.") if rest > 0 else "",
        tag("script", Html(data.replace("<", "\\u003c")), type="application/json"),
        class_="table",
    )


def number(value: float) -> str:
    """Format a number briefly for a table. A whole number keeps all its digits."""
    return str(int(value)) if abs(value) < 1e15 and value == int(value) else f"{value:.6g}"


def write(path: str, content: Html) -> None:
    """Write a page to a file, pipe or device. Refuse to replace a file that has content and is not named as HTML."""
    try:
        if path == "-":
            raise GpuhopError("--html takes the name of a file. For standard output, give /dev/stdout")
        has_html_suffix = path.lower().endswith((".html", ".htm"))
        if os.path.isfile(path) and os.path.getsize(path) and not has_html_suffix:
            raise GpuhopError(f"--html would replace {path}, which is no page. Name another file, such as page.html")
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must not be replaced.
            with open(path, "wb") as file:
                file.write(content.encode())
        else:
            files.write_atomically(os.path.realpath(path), content.encode(), sync=False)
    except OSError as error:
        raise GpuhopError(f"--html: cannot write {path}: {error.strerror}. Name a file in a writable folder") from None


def _cell(value: Value) -> Cell:
    """Convert any value to a `Cell` whose sort key, if it has one, is finite."""
    if isinstance(value, Cell):
        return value if value.key is None or math.isfinite(value.key) else value._replace(key=None)
    if value is None or isinstance(value, str):
        return Cell(value or "")
    return _cell(Cell(number(value), value))


def _packed(cell: Cell) -> object:
    """Return a cell as `page.js` reads it: its text alone, or a list of its text, sort key and tone."""
    return _printable(cell.text) if cell.key is None and not cell.tone else [_printable(cell.text), *cell[1:]]


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def _escape(text: str) -> str:
    return html.escape(_printable(text))
