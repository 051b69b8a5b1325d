"""These functions load the rules of `rules.toml`, and match log lines against them."""

import functools
import json
import os
import re
import typing
from typing import Any, Dict, List, Match, NamedTuple, Optional, Sequence, Tuple

# A class, a group, a repeat, or one character, which may be escaped.
_TOKEN = re.compile(r"\[(?:\\.|[^\]])+\]|\(\?(?:=|-i:)[\w ]+\)|\{[\d,]+\}|\\.|.")


class Rule(NamedTuple):
    """A `Rule` says what a matching log line means. The top of `rules.toml` explains its fields."""

    cause: str
    weight: str
    example: str = ""
    summary: Optional[str] = None
    fix: Optional[str] = None
    warns: bool = False
    explains: Sequence[str] = ()


class Pattern(NamedTuple):
    """A `Pattern` is one of a rule's regular expressions, not yet compiled."""

    rule: Rule
    source: str
    key: str  # Text that every match contains, in lower case. A substring test is far quicker than the regex.


@functools.lru_cache(maxsize=None)
def _document() -> Dict[str, Any]:
    """Return the rules. runner.pyz holds them as JSON, since Python reads TOML only from 3.11."""
    path = os.path.join(os.path.dirname(__file__), "rules.toml")
    if os.path.exists(path):
        import tomllib

        with open(path, "rb") as file:
            return tomllib.load(file)
    import pkgutil

    document: Dict[str, Any] = json.loads(pkgutil.get_data(__name__, "rules.json") or b"")
    return document


def default_text(cause: str) -> Tuple[str, str]:
    """Return the default summary and fix of a cause."""
    summary, fix = _document()["causes"][cause]
    return summary, fix


@functools.lru_cache(maxsize=None)
def patterns() -> List[Pattern]:
    """Return the patterns of all rules, in the order of the file."""
    found = []
    for table in _document()["rule"]:
        rule = Rule(**{name: value for name, value in table.items() if name != "match"})
        found += [Pattern(rule, source, _key(source)) for source in table["match"]]
    return found


def match(line: str, candidates: List[Pattern]) -> Optional[Tuple[Rule, Match[str]]]:
    """Return the first rule whose pattern matches the line, with the match, or None."""
    lowered = line.lower()
    for pattern in candidates:
        found = _compiled(pattern.source).search(line) if pattern.key in lowered else None
        if found:
            return pattern.rule, found
    return None


@functools.lru_cache(maxsize=None)
def _compiled(source: str) -> typing.Pattern[str]:
    return re.compile(source, re.IGNORECASE)


def _key(source: str) -> str:
    """Return the longest run of literal characters outside any group of a regular expression, in lower case."""
    text, depth = "", 0
    for token in _TOKEN.findall(source):
        if token == "(":
            depth += 1
        if depth:
            if token == ")":
                depth -= 1
            text += "\0"
        elif token.startswith("(?"):
            text += "\0" + re.sub(r"^\(\?(=|-i:)", "", token[:-1]) + "\0"
        elif token in ("?", "*") or token[0] == "{":
            text = text[:-1] + "\0"
        else:
            is_plain = not token[-1].isalnum() if token[0] == "\\" else len(token) == 1 and token not in ".^$+"
            text += token[-1] if is_plain else "\0"
    return max(text.split("\0"), key=len).lower()
