"""A `LossCheck` tells when a task's loss is no longer finite."""

import math
from collections import Counter
from typing import Dict, Optional, Set

from . import names
from .names import Pair, Pairs

_TRAINING_LOSSES = ("loss", "trainloss", "totalloss")


class LossCheck:
    """A loss has diverged if it was finite before. One that never was may be a setting or a placeholder."""

    def __init__(self) -> None:
        self._last: Dict[str, float] = {}
        self._were_finite: Set[str] = set()
        self._not_finite: "Counter[str]" = Counter()  # How often in a row.

    def add(self, pairs: Pairs) -> None:
        for name, value in pairs:
            if names.is_loss(name):
                self._last[name] = value
                if math.isfinite(value):
                    self._were_finite.add(name)
                    self._not_finite.pop(name, None)
                else:
                    self._not_finite[name] += 1

    @property
    def fault(self) -> Optional[Pair]:
        """This is a loss that has diverged, with its value, if there is one."""
        name = next(filter(self._has_diverged, self._not_finite), None)
        return None if name is None else (name, self._last[name])

    def _has_diverged(self, name: str) -> bool:
        if name in self._were_finite or names.spelling(name) in _TRAINING_LOSSES:
            return True
        if any(map(math.isfinite, self._last.values())):  # Then it stands for a validation that has yet to run.
            return False
        return math.isnan(self._last[name]) or self._not_finite[name] > 1  # A setting such as loss_clip=inf comes once.
