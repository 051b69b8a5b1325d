"""Limit how deeply users' TOML and JSON may nest, so that no parser runs out of stack or time."""

import re
from typing import Any

DEEPEST = 64
TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"

# A dotted key nests too, and a long one takes the parser minutes.
_LONG_KEY = re.compile(
    rf"""(?m)(?:^[ \t]*\[*|\{{)[ \t]*(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{DEEPEST}}}"""
)


def parse_toml(source: str) -> dict[str, Any]:
    """Parse TOML, or raise ValueError. Floats stay as the text that was typed, such as 1e-4 and 0.10."""
    import tomllib

    if _LONG_KEY.search(source):
        raise ValueError(TOO_DEEP)
    try:
        document = tomllib.loads(source, parse_float=str)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check(document)
    return document


def check(value: object) -> None:
    """Raise ValueError if the lists and dicts of a parsed value are nested too deeply."""
    level = [value]
    for _ in range(DEEPEST + 1):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [inner for container in containers for inner in container]
    if level:
        raise ValueError(TOO_DEEP)
