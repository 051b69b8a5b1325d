"""This is asynchronous successive halving, with the decisions of Optuna's `SuccessiveHalvingPruner`."""

import math
from typing import Iterable, NamedTuple, Optional, Sequence

from ..jobdir.spec import Settings


class Asha(NamedTuple):
    """A task is judged when it has reported the objective `first` times, and `factor` times as often, and so on."""

    first: int
    factor: int
    rungs: Sequence[int]  # If there are any, these take the place of that series.
    maximizes: bool

    def is_rung(self, reports: int) -> bool:
        if self.rungs:
            return reports in self.rungs
        rung = self.first
        while rung < reports:
            rung *= self.factor
        return rung == reports

    def prunes(self, value: float, earlier: Iterable[float]) -> bool:
        """Tell whether a value is outside the best share of those at its rung. The very best always goes on."""
        if math.isnan(value):
            return True
        ranked = sorted([value, *(each for each in earlier if not math.isnan(each))], reverse=self.maximizes)
        last_kept = ranked[max(len(ranked) // self.factor, 1) - 1]
        return value < last_kept if self.maximizes else value > last_kept


def of_settings(settings: Settings) -> Optional[Asha]:
    if not settings.prune:
        return None
    _, first, factor = settings.prune.split(":")
    return Asha(int(first), int(factor), settings.prune_rungs, bool(settings.maximize))
