"""These functions parse the distributions of `--samples`, and draw from them."""

import math
import random
import re

from ..remote.search.space import Distribution
from . import grid
from .spelling import suggestion

_KINDS = ("uniform", "loguniform", "randint", "choice")
_CALL = re.compile(r"\s*(\w+)\s*\((.*)\)\s*", re.DOTALL)
_LARGEST_INTEGER = 2**53


def is_distribution(text: str | None) -> bool:
    """Tell whether all of a parameter's values are written as one of the distributions."""
    call = _as_call(text)
    return call is not None and call[0] in _KINDS


def parse(text: str | None) -> Distribution | None:
    """Return the distribution that a parameter's values spell, or None for plain values. Raise ValueError if faulty."""
    call = _as_call(text)
    if call is None:
        if text and text.startswith(tuple(f"{kind}(" for kind in _KINDS)) and text.count("(") > text.count(")"):
            raise ValueError("its closing bracket is missing")
        return None
    kind, arguments = call[0], grid.split_values(call[1].strip(), strips=True)
    if kind not in _KINDS:
        if len(arguments) < 2:
            return None
        raise ValueError(f"{kind} is no distribution.{suggestion(kind, _KINDS)} There are: {', '.join(_KINDS)}")
    if kind == "choice":
        if not all(arguments):
            raise ValueError("choice has an empty value")
        return Distribution(kind, choices=arguments)
    try:
        low, high = map(int if kind == "randint" else float, arguments)
    except ValueError:
        numbers = "whole numbers" if kind == "randint" else "numbers"
        raise ValueError(f"{kind} takes two {numbers}, the lowest value and the highest") from None
    return bounded(kind, low, high)


def bounded(kind: str, low: float, high: float) -> Distribution:
    """Return a distribution between two bounds, or raise ValueError if there can be none."""
    if kind == "randint" and max(abs(low), abs(high)) > _LARGEST_INTEGER:
        raise ValueError("its bounds are too large")
    if not math.isfinite(high - low):
        raise ValueError("its bounds must be finite")
    if low > high or (low == high and kind != "randint"):
        raise ValueError(f"its lowest value, {low:g}, must be less than its highest, {high:g}")
    if kind == "loguniform" and low <= 0:
        raise ValueError("its bounds are the values themselves, and must be above 0, as in loguniform(1e-5,1e-1)")
    return Distribution(kind, low, high)


def draw(distribution: Distribution, seed: int, sample: int, name: str) -> str:
    """Return a parameter's value in one sample. It depends neither on the other parameters nor on the other samples."""
    # Python keeps only `random()` the same from version to version, so the common kinds use nothing else.
    generator = random.Random(f"{seed} {sample} {name}".encode(errors="surrogateescape"))
    kind, a, b = distribution.kind, distribution.a, distribution.b
    if kind == "choice":
        return generator.choices(distribution.choices, distribution.weights or None)[0]
    if kind == "randint":
        value: float = min(a + math.floor(generator.random() * (b - a + 1)), b)
    elif kind == "uniform":
        value = generator.uniform(a, b)
    elif kind == "loguniform":
        value = math.exp(generator.uniform(math.log(a), math.log(b)))
    elif kind == "normal":
        value = generator.normalvariate(a, b)
    elif kind == "lognormal":
        value = generator.lognormvariate(a, b)
    else:
        value = generator.betavariate(a, b)
    return distribution.text(value)


def _as_call(text: str | None) -> tuple[str, str] | None:
    """Return the name and the inside of a text such as `name(a,b)`. The list `f(1),f(2)` is none."""
    call = _CALL.fullmatch(text or "")
    if call is None:
        return None
    depth = 0
    for bracket in re.findall(r"[()]", call[2]):
        depth += 1 if bracket == "(" else -1
        if depth < 0:
            return None
    return call[1], call[2]
