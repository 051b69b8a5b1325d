"""What the runner does differently when a scheduler has started it."""

from typing import Callable, NamedTuple, Optional

from ..jobdir.journal import Ledger
from ..jobdir.spec import Settings
from ..jobdir.starts import Start
from ..runner.coordinator.recorder import Result
from ..system import formatting
from ..system.loop import Loop


class Limit(NamedTuple):
    seconds: float
    reason: str


def time_limit(settings: Settings, seconds: Optional[float]) -> Optional[Limit]:
    of = f" of {formatting.duration(settings.time)}" if settings.time else ""
    return Limit(seconds, f"reached its time limit{of}") if seconds else None


class Batch:
    service = ""

    def __init__(self, start: Start, settings: Settings) -> None:
        self._start = start
        self._settings = settings

    @property
    def is_over_its_requeues(self) -> bool:
        return self._start.restarts > self._settings.max_requeues

    def begin(self, ledger: Ledger) -> None:
        """Before any task is chosen."""

    def limit(self) -> Optional[Limit]:
        return time_limit(self._settings, self._settings.time)

    def watch_for_preemption(self, loop: Loop, preempted: Callable[[], None]) -> None:
        """For a scheduler that does not simply send TERM."""

    def conclude(self, result: Result, was_interrupted: bool) -> Result:
        """Decide on the requeue."""
        if not (self._settings.requeue and result.state in ("timeout", "preempted")):
            return result
        if self._start.restarts < self._settings.max_requeues:
            return result._replace(requeue=True)
        return result._replace(reason=f"{result.reason}, and it has used up --max-requeues")

    def leave(self, result: Result) -> int:
        """Have the scheduler's record agree with ours. Returns the exit code."""
        return 0 if result.state == "succeeded" else result.exit_code or 1
