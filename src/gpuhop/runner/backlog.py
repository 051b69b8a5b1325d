"""The tasks that a start has still to run, in order."""

from collections import OrderedDict
from typing import Hashable, Iterator, Optional


class Backlog:
    def __init__(self, fresh: Iterator[int]) -> None:
        self._fresh = fresh
        self._next_fresh = next(fresh, None)
        self._again: "OrderedDict[int, Optional[Hashable]]" = OrderedDict()

    def __bool__(self) -> bool:
        return self._next_fresh is not None or bool(self._again)

    def put_back(self, task: int, only_on: Optional[Hashable] = None) -> None:
        """It goes before the fresh tasks."""
        self._again[task] = only_on

    def unpin(self) -> None:
        self._again = OrderedDict.fromkeys(self._again)

    def peek(self, device: Hashable) -> Optional[int]:
        for task, only_on in self._again.items():
            if only_on in (None, device):
                return task
        return self._next_fresh

    def remove(self, task: int) -> None:
        if task in self._again:
            del self._again[task]
        else:
            self._next_fresh = next(self._fresh, None)
