"""The rules of `rules.toml`."""

import functools
import os
import re
import tomllib
from collections.abc import Sequence
from typing import Any, NamedTuple

# A class, a group, a repeat, or one character, which may be escaped.
_TOKEN = re.compile(r"\[(?:\\.|[^\]])+\]|\(\?(?:=|-i:)[\w ]+\)|\{[\d,]+\}|\\.|.")


class Rule(NamedTuple):
    cause: str
    weight: str
    example: str = ""
    summary: str | None = None
    fix: str | None = None
    warns: bool = False
    explains: Sequence[str] = ()


class Pattern(NamedTuple):
    rule: Rule
    source: str
    key: str  # Text that every match holds, in lower case. Looking for it is far quicker.


@functools.cache
def _document() -> dict[str, Any]:
    with open(os.path.join(os.path.dirname(__file__), "rules.toml"), "rb") as file:
        return tomllib.load(file)


def wording(cause: str) -> tuple[str, str]:
    """A cause's summary and fix."""
    summary, fix = _document()["causes"][cause]
    return summary, fix


@functools.cache
def patterns() -> list[Pattern]:
    found = []
    for table in _document()["rule"]:
        rule = Rule(**{name: value for name, value in table.items() if name != "match"})
        found += [Pattern(rule, source, _key(source)) for source in table["match"]]
    return found


def match(line: str, among: list[Pattern]) -> tuple[Rule, re.Match[str]] | None:
    lowered = line.lower()
    for pattern in among:
        if pattern.key in lowered and (found := _compiled(pattern.source).search(line)):
            return pattern.rule, found
    return None


@functools.cache
def _compiled(source: str) -> re.Pattern[str]:
    return re.compile(source, re.IGNORECASE)


def _key(source: str) -> str:
    """The longest run of plain characters outside any group."""
    text, depth = "", 0
    for token in _TOKEN.findall(source):
        depth += token == "("
        if depth:
            depth -= token == ")"
            text += "\0"
        elif token.startswith("(?"):
            text += "\0" + re.sub(r"^\(\?(=|-i:)", "", token[:-1]) + "\0"
        elif token in ("?", "*") or token[0] == "{":
            text = text[:-1] + "\0"
        else:
            is_plain = not token[-1].isalnum() if token[0] == "\\" else len(token) == 1 and token not in ".^$+"
            text += token[-1] if is_plain else "\0"
    return max(text.split("\0"), key=len).lower()
