"""These functions find the metrics in JSON, and in a Python dict as it is printed."""

import json
import math
import re
from typing import Any, Iterator, Optional, Tuple

from .names import LONGEST, Pair, Pairs

_DEEPEST = 8
_NUMBER = re.compile(
    r"""
    ( [-+]? (?: (?: [1-9]\d{0,2} (?:,\d{3})+ | \d+ ) (?:\.\d*)? | \.\d+ ) (?:e[-+]?\d+)? | [-+]? (?:nan|inf(?:inity)?) )
    (?: /\d+ | [ ]?% | [mun\u00b5]?s | sec | min | h | [kmgt]i?b | x )? (?: /s )?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_PYTHON_WORDS = {"'": '"', "True": "true", "False": "false", "None": "null", "nan": "NaN", "inf": "Infinity"}
_PYTHON_WORD = re.compile(r"'|(?<=[ -])(?:True|False|None|nan|inf)(?=[,}\]])")

decode = json.JSONDecoder(parse_int=float).raw_decode


def parse(text: str) -> Optional[Tuple[Any, str]]:
    """Return the dict that a text begins with, and the rest of the text; or None if it cannot be parsed."""
    if text[1:].lstrip().startswith("'") or " True" in text or " None" in text:
        spellings = [_PYTHON_WORD.sub(lambda word: _PYTHON_WORDS[word.group()], text), text]
    else:
        spellings = [text]
    for spelling in spellings:
        try:
            value, end = decode(spelling)
        except (ValueError, RecursionError):
            continue
        return value, spelling[end:]
    return None


def number(text: str) -> Optional[float]:
    """Return the number that a text is, apart from any unit; or None."""
    match = _NUMBER.fullmatch(text.strip())
    return float(match[1].replace(",", "")) if match else None


def with_true_loss(pairs: Pairs) -> Pairs:
    """Undo how Hugging Face's Trainer logs a loss of NaN: as 0, beside a gradient norm of NaN."""
    if ("loss", 0.0) in pairs and math.isnan(dict(pairs).get("grad_norm", 0.0)):
        return [(name, math.nan if name == "loss" else value) for name, value in pairs]
    return pairs


def flatten(value: Any, lists: bool = False, name: str = "", depth: int = 0) -> Iterator[Pair]:
    """Yield the metrics in a JSON value: `{"val": {"acc": 1}}` holds `val/acc`. With `lists`, a list is a history."""
    if isinstance(value, str):
        value = number(value)
    if isinstance(value, float) and 0 < len(name) <= LONGEST:
        yield name, value
    elif isinstance(value, dict) and depth < _DEEPEST:
        for key, inner in value.items():
            key = key.encode("utf-8", "replace").decode()
            yield from flatten(inner, lists, f"{name}/{key}" if name else key, depth + 1)
    elif isinstance(value, list) and lists and depth < _DEEPEST:
        for inner in value:
            yield from flatten(inner, lists, name, depth + 1)
