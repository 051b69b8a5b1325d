"""`Reruns` keeps the tasks that have failed beside others, and says among how many each may run again."""

import math
from collections import Counter
from typing import Dict, Iterable, NamedTuple, Set, Tuple

from .peaks import Parameters

_FAILURES_OF_A_VALUE = 2


class Bounds(NamedTuple):
    """These are the most tasks, with itself, among which a task may run, and the smallest GPU."""

    on_gpu: float = math.inf
    on_host: float = math.inf
    gpu_megabytes: float = 0.0


class Reruns:
    """It also tells a hungry task, for which a lower number would not help the others, from a crowded one."""

    def __init__(self) -> None:
        self._bounds: Dict[int, Bounds] = {}  # By task.
        self._failures: "Counter[Tuple[str, str]]" = Counter()  # By parameter and value, since that last succeeded.
        self._last_success: Parameters = {}

    def __contains__(self, task: int) -> bool:
        return task in self._bounds

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def count_without(self, tasks: Set[int]) -> int:
        return len(self._bounds) - len(tasks & self._bounds.keys())

    def bounds(self, tasks: Iterable[int]) -> Bounds:
        """Return the tightest of these tasks' bounds."""
        on_gpu, on_host, megabytes = zip(Bounds(), *(self._bounds[task] for task in tasks if task in self._bounds))
        return Bounds(min(on_gpu), min(on_host), max(megabytes))

    def is_hungry(self, task: int, parameters: Parameters, survivors: Iterable[Parameters]) -> bool:
        """Tell whether a task has failed before, or has a value, such as a batch size, with which all tasks fail.

        `survivors` are running, and have come much further than it did.
        """
        unusual = [(name, value) for name, value in parameters.items() if self._last_success.get(name, value) != value]
        failing = {pair for pair in unusual if self._failures[pair] >= _FAILURES_OF_A_VALUE}
        return task in self._bounds or bool(failing.difference(*(each.items() for each in survivors)))

    def add(self, task: int, parameters: Parameters, bounds: Bounds) -> None:
        self._bounds[task] = bounds
        self._failures.update(parameters.items())

    def ended_for_good(self, task: int, parameters: Parameters, has_succeeded: bool) -> None:
        self._bounds.pop(task, None)
        if has_succeeded:
            self._last_success = parameters
            for pair in parameters.items():
                del self._failures[pair]
