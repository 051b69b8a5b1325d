"""This module finds progress bars in shapes, and tells which of a bar's values are new."""

import re
from typing import Dict, Optional, Set, Tuple

from . import names
from .names import Pairs
from .shapes import MARKER

_TIME = rf"(?:\?|{MARKER}(?::{MARKER})*)"
_TQDM_BAR = re.compile(rf"(?:: +)?{MARKER}%\|[^|]*\|")
_TQDM_TIMES = re.compile(rf"[^\s|]{{1,20}} \[{_TIME}(?:<{_TIME})?, *[^\s,]{{1,8}}? ?\w*/\w+[,\]]")
_ULTRALYTICS_BAR = re.compile(rf": +{MARKER}% [\u2501\u2578\u2500]+.*")
_KERAS_BAR = re.compile(rf"{MARKER}/\w*{MARKER}? (?:\[[=>.]+\]|\u2501)")


def without_bar(shape: str) -> Tuple[str, bool]:
    """Return a shape without its progress bar, and whether it had one."""
    rest = _ULTRALYTICS_BAR.sub("", _TQDM_BAR.sub("  ", shape)) if "%" in shape else shape
    rest = _TQDM_TIMES.sub("  ", rest) if "[" in rest else rest
    return rest.rstrip(), rest != shape or bool(_KERAS_BAR.search(shape))


class Redraws:
    """A bar shows the last validation's result again at every step. That is one report, or one for each epoch."""

    def __init__(self) -> None:
        self._shown: Dict[str, str] = {}  # As text, so that NaN equals itself.
        self._epoch: Optional[float] = None
        self._reported_in_epoch: Set[str] = set()

    def new_values(self, pairs: Pairs) -> Pairs:
        """Return what a frame of the bar reports."""
        epoch = next((value for name, value in pairs if names.counter_kind(name) == "epoch"), None)
        # A value that has stood for a whole epoch is that epoch's result too.
        overdue = self._shown.keys() - self._reported_in_epoch if epoch != self._epoch else set()
        if epoch != self._epoch:
            self._epoch, self._reported_in_epoch = epoch, set()
        changed = {name for name, value in pairs if self._shown.get(name) != repr(value)}
        self._reported_in_epoch |= changed
        self._shown = {name: repr(value) for name, value in pairs}
        return [(name, value) for name, value in pairs if name in changed or name in overdue]

    def end_bar(self) -> None:
        """Take the next frame for that of a new bar, as after Keras's line "Epoch 2/9"."""
        self._shown = {}
