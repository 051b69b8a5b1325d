"""These types describe what a search draws from, and turn a drawn number into a parameter's text."""

import math
from typing import Dict, NamedTuple, Optional, Sequence

from ..system.files import Json, known_fields

_DIGITS = 6


class Distribution(NamedTuple):
    """A distribution is that of one parameter. Which fields count depends on its kind."""

    kind: str  # uniform, loguniform, randint or choice; from a W&B sweep file also normal, lognormal or beta.
    a: float = 0.0  # The lower bound, the mean or alpha.
    b: float = 0.0  # The upper bound, the deviation or beta.
    choices: Sequence[str] = ()
    weights: Sequence[float] = ()
    step: Optional[float] = None  # Values are rounded to a multiple of it.

    @property
    def is_bounded(self) -> bool:
        return self.kind in ("uniform", "loguniform", "randint")

    def text(self, value: float) -> str:
        """Return a drawn number as it goes on a command line: short, and still within the bounds."""
        if self.kind == "randint":
            return str(int(value))
        if self.step:
            rounded = round(value / self.step) * self.step
            return str(rounded) if isinstance(self.step, int) else repr(float(f"{rounded:.12g}"))
        if not self.is_bounded:
            return repr(float(f"{value:.{_DIGITS}g}"))
        # A narrow range, such as that of Adam's beta2, needs more digits.
        narrowness = max(abs(self.a), abs(self.b)) / (self.b - self.a)
        digits = _DIGITS + max(round(math.log10(narrowness)), 0)
        return repr(float(min(max(float(f"{value:.{digits}g}"), self.a), self.b)))


class Search(NamedTuple):
    """A search says how a sweep's samples are drawn."""

    space: Dict[str, Distribution]
    sampler: str  # random or tpe
    seed: int
    samples: int  # How many there are so far.

    def to_json(self) -> Json:
        return dict(self._asdict(), space={name: each._asdict() for name, each in self.space.items()})


def parse_search(document: Json) -> Search:
    space = {name: known_fields(Distribution, each) for name, each in document["space"].items()}
    return known_fields(Search, dict(document, space=space))
