"""A line's shape is its text with a marker in place of each number.

A log has few shapes and many lines. So a shape is studied once, and each line costs only one split.
"""

import re
from typing import List, NamedTuple, Optional, Sequence

MARKER = "[\ue000-\uf8ff]"  # The first of these characters stands for a line's first number, and so on.

_FIRST_MARKER, _MOST_NUMBERS = 0xE000, 0x1900
_SHORT_TEXT = 40
_LIKE_SIZE = 1.5  # A number in brackets that differs by more is taken for a deviation.
# Digits that belong to a name are no number, as in f1, top-5, top 5, Acc@1, mAP@.5 and mAP@0.5:0.95.
_NUMBER = re.compile(
    r"""
    ( \d (?<![\w@]\d) (?<!\w-\d) (?<![\d@]\.\d) (?<![Tt]op[ ]\d) (?<!@0\.5:\d) (?<!\.5:\.\d) (?<!@0\.50:\d)
      \d* (?: \.\d+ | \.(?=[eE][-+]?\d) )? (?:[eE][-+]?\d+)? )
    """,
    re.VERBOSE | re.ASCII,
)
split = _NUMBER.split  # It gives a line's texts and its numbers in turn.


def of_texts(texts: Sequence[str]) -> str:
    """Return the shape of a line that has numbers between these texts."""
    first, *rest = (_shortened(text) for text in texts[:_MOST_NUMBERS])
    return first + "".join(chr(_FIRST_MARKER + number) + text for number, text in enumerate(rest))


def _shortened(text: str) -> str:
    """Return a text without markers, and without the very long gaps and words that would make patterns slow."""
    text = re.sub(MARKER, "?", text)
    return re.sub(r"(\s{8})\s+|(?<!\S)\S+(\S{100})", r"\1\2", text) if len(text) > _SHORT_TEXT else text


def position(marker: str) -> int:
    """Return where the number that a marker stands for is, in what `split` returns."""
    return 2 * (ord(marker) - _FIRST_MARKER) + 1


class Value(NamedTuple):
    """A value says how to get one number from the split of any line of a shape."""

    at: int  # A position, or 0 if `prefix` is all of it.
    prefix: str = ""  # A sign or a leading point; or a word such as nan.
    groups: Sequence[int] = ()  # The positions of what follows after commas, as in 12,345.
    must_be_fraction: bool = False  # A whole number there is something else, such as a port.
    must_be_whole: bool = False  # It is the first of two, and 0.5/0.6 does not say which is which.
    mean_at: int = 0  # The position of a number in brackets that is a running mean if it is of a like size.

    @property
    def is_plain(self) -> bool:
        return self == Value(self.at) and self.at > 0

    def read(self, parts: List[str]) -> Optional[float]:
        text = parts[self.at] if self.at else ""
        if self.groups:
            text = ",".join([text, *(parts[at] for at in self.groups)])
            if not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
                return None
        if (self.must_be_fraction and text.isdigit()) or (self.must_be_whole and "." in text):
            return None
        try:
            value = float(self.prefix + text.replace(",", ""))
        except ValueError:
            return None
        if self.mean_at and value / _LIKE_SIZE <= float(parts[self.mean_at]) <= value * _LIKE_SIZE:
            return float(parts[self.mean_at])
        return value


def value_of(text: str) -> Value:
    """Return the value for a piece of a shape that is one number, with any sign and commas."""
    markers = re.findall(MARKER, text)
    if not markers:
        return Value(0, text)
    return Value(position(markers[0]), text.partition(markers[0])[0], tuple(map(position, markers[1:])))
