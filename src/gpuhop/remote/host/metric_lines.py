"""This module parses the metrics in what a task prints: `name=value`, `name:value`, and lines of JSON."""

import json
import re
from typing import Any, Iterator, List, Tuple

from ..system.formatting import without_escapes

Pair = Tuple[str, float]

_LONGEST_NAME = 80
_DEEPEST = 8
_SPLIT = r"train(?:ing)?|val(?:id|idation)?|test|eval"
_TAG = re.compile(rf"\[({_SPLIT})\]", re.IGNORECASE)
_UNTAGGED = re.compile(rf"{_SPLIT}|(global_)?step|iter|epoch|lr", re.IGNORECASE)
_URL = re.compile(r"://\S+")
_PAIR = re.compile(
    r"""
    (?<![\w./@-])
    (?: ["'] (?P<quoted> [^\W\d][\w./@ -]{0,79} ) ["']
      | (?P<name> (?: (?:train(?:ing)?|val(?:id|idation)?|test|eval|best) \.? [ ] )?
                  (?: top-?\d [ ] | [a-z]{1,20} [ ] (?=rate\b) )? [^\W\d][\w./@-]{0,79} ) )
    (?P<sign> [ \t]{0,40} [:=] [ \t]{0,40} )
    (?: ["'] | (?:tensor|array|np\.\w+)\(\[? )?
    (?P<value> [-+]? (?: (?: [1-9]\d{0,2} (?:,\d{3})+ | \d+ ) (?:\.\d*)? | \.\d+ ) (?:e[-+]?\d+)?
             | [-+]? (?:nan|inf(?:inity)?) )
    (?: /\d+ | % | [mun\u00b5]?s | sec | min | h | [kmgt]i?b | x )? (?: /s )?
    (?! [\w%/] | [-:.,]\d | \.\w | (?<=%)\| | (?<=\.)\. )  # A time, a date, a version, a list or a progress bar.
    """,
    re.VERBOSE | re.IGNORECASE,
)
_NO_METRIC = re.compile(
    r"(cuda|cpu|device|localhost|port|(?:local_)?rank|pid|line|errno|exitcode|debug|info|warn(?:ing)?|root|__main__)\Z",
    re.IGNORECASE,
)
_ERROR_MESSAGE = re.compile(
    r"[A-Za-z](?:Error|Exception|Warning): |NCCL (?:INFO|WARN)|(?:srun|slurmstepd|^gpuhop): |CUDA_LAUNCH_BLOCKING"
)
_QUOTES_CODE = re.compile(r'Traceback \(most recent call last\)|File ".*", line \d|:\d+: \w*Warning: ')
_INDENTED = re.compile(r"(?:\[\w+\]: ?)?(?:  |\t)")
_OBJECT = re.compile(r"""\{\s*["']""")
_PYTHON_WORDS = {"'": '"', "True": "true", "False": "false", "None": "null", "nan": "NaN", "inf": "Infinity"}
_PYTHON_WORD = re.compile(r"'|(?<=[ -])(?:True|False|None|nan|inf)(?=[,}\]])")

decode = json.JSONDecoder(parse_int=float).raw_decode


class LineReader:
    """A line reader finds the metrics in successive lines of a log, and skips tracebacks and error messages."""

    def __init__(self) -> None:
        self._is_in_traceback = False

    def read(self, line: str) -> List[Pair]:
        if "\x1b" in line:
            line = without_escapes(line)
        if self._is_in_traceback and _INDENTED.match(line):
            return []
        self._is_in_traceback = False
        if ":" not in line and "=" not in line and "File" not in line:
            return []
        if "{" in line:
            opening = _OBJECT.search(line)
            if opening and not _ERROR_MESSAGE.search(line, 0, opening.start()):
                for text in _spellings(line[opening.start() :]):
                    try:
                        value, end = decode(text)
                    except (ValueError, RecursionError):
                        continue
                    return _pairs(line[: opening.start()]) + list(flatten(value, lists=False)) + _pairs(text[end:])
        if ("Traceback" in line or "File" in line or "Warning" in line) and _QUOTES_CODE.search(line[:1000]):
            self._is_in_traceback = True
            return []
        return [] if _ERROR_MESSAGE.search(line) else _pairs(line)


def flatten(value: Any, lists: bool, name: str = "", depth: int = 0) -> Iterator[Pair]:
    """Yield the metrics in a JSON value: `{"val": {"acc": 1}}` holds `val/acc`. With `lists`, a list is a history."""
    if isinstance(value, float) and 0 < len(name) <= _LONGEST_NAME:
        yield name, value
    elif isinstance(value, dict) and depth < _DEEPEST:
        for key, inner in value.items():
            key = key.encode("utf-8", "replace").decode()
            yield from flatten(inner, lists, f"{name}/{key}" if name else key, depth + 1)
    elif isinstance(value, list) and lists and depth < _DEEPEST:
        for inner in value:
            yield from flatten(inner, lists, name, depth + 1)
    elif isinstance(value, str) and name:
        yield from ((name, number) for _, number in _pairs(f"x={value}") if _PAIR.fullmatch(f"x={value}"))


def _spellings(text: str) -> Iterator[str]:
    """Yield the text as it is, and then turned from the `repr` of a Python dict into JSON."""
    yield text
    yield _PYTHON_WORD.sub(lambda word: _PYTHON_WORDS[word.group()], text)


def _pairs(text: str) -> List[Pair]:
    """Return the `name=value` and `name: value` metrics in a piece of text."""
    found = []
    tag = _TAG.search(text) if "[" in text else None  # As in `[val] loss: 0.9`.
    for quoted, name, sign, value in _PAIR.findall(_URL.sub("", text) if "://" in text else text):
        is_address = sign == ":" and "." in name and value.isdigit()  # train.py:12, or a host and its port.
        if not is_address and not _NO_METRIC.match(name):
            if tag and name and not _UNTAGGED.match(name):
                name = f"{tag.group(1)} {name}"
            found.append((quoted or name, float(value.replace(",", ""))))
    return found
