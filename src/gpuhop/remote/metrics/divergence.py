"""A `LossCheck` tells when a task's loss is no longer finite."""

import math
from typing import Dict, Optional, Set

from . import names
from .names import Pair, Pairs


class LossCheck:
    """A loss that has never been finite, beside one that is, is taken for a placeholder: no validation has run yet."""

    def __init__(self) -> None:
        self._last: Dict[str, float] = {}
        self._were_finite: Set[str] = set()
        self._not_finite: Set[str] = set()

    def add(self, pairs: Pairs) -> None:
        for name, value in pairs:
            if names.is_loss(name):
                self._last[name] = value
                if math.isfinite(value):
                    self._were_finite.add(name)
                    self._not_finite.discard(name)
                else:
                    self._not_finite.add(name)

    @property
    def fault(self) -> Optional[Pair]:
        """This is a loss whose last value is NaN or infinite, if there is one."""
        if not self._not_finite:
            return None
        # Hugging Face's Trainer logs a training loss that is NaN as 0.
        has_sound_loss = any(value and math.isfinite(value) for value in self._last.values())
        for name in sorted(self._not_finite):
            is_main_loss = names.spelling(name) in ("loss", "trainloss", "trainingloss", "totalloss")
            if name in self._were_finite or is_main_loss or not has_sound_loss:
                return name, self._last[name]
        return None
