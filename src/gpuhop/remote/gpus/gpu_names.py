"""This module matches the GPU type that a user types with the names that machines and services have."""

import re
from typing import Iterable, List


def matching(wanted: str, names: Iterable[str]) -> List[str]:
    """Return the names that fit the wanted type.

    More than one means that it is ambiguous. `a100-80gb` and `rtx4090` fit their cards; `a10` does not fit an A100.
    """
    matching = sorted({name for name in names if _matches(wanted, name)})
    words = _words(wanted)
    exact = [name for name in matching if len(words) > 1 and _words(name)[-len(words) :] == words]
    return exact if len(exact) == 1 else matching


def _matches(wanted: str, name: str) -> bool:
    words = _words(name)
    known = set(words) | {a + b for a, b in zip(words, words[1:])}
    known |= {word.rstrip("0123456789") for word in words if word.startswith("sxm")}
    return all(word in known for word in _words(wanted))


def _words(name: str) -> List[str]:
    return re.findall(r"[a-z0-9]+", name.lower())
