"""This module keeps one bad GPU from failing the whole queue, without blaming a good one for bad tasks.

A device on which several tasks in a row fail at once is a suspect, and rests ever longer between tasks.
Once another device has had nothing but success meanwhile, one of those tasks is tried there. If it
succeeds, the suspect is retired and its other failures run again. If it fails too, the suspect is cleared.
"""

from typing import Dict, Hashable, List, NamedTuple, Optional

_AT_ONCE_SECONDS = 30.0
_FIRST_REST_SECONDS = 0.5
_LONGEST_REST_SECONDS = 600.0
_REMEMBERED_FAILURES = 1000


class HealthDecision(NamedTuple):
    """This tells the dispatcher which tasks to run again, and whether to retire a suspect device."""

    rerun: List[int]
    suspect: Hashable
    witness: Optional[Hashable]  # Where the trial is to run. None: there is proof, so retire the suspect.


class _History:
    """This holds one device's recent results. Its streak is the tasks that have failed at once, in a row."""

    def __init__(self, has_gpu: bool) -> None:
        self.has_gpu = has_gpu
        self.streak: Dict[int, None] = {}  # Tasks, in order.
        self.streak_began = 0.0
        self.last_success: Optional[float] = None
        self.last_failure: Optional[float] = None
        self.trial: Optional[int] = None
        self.is_proved_bad = False

    @property
    def excess(self) -> int:
        """Return by how much the streak exceeds the length at which it is suspicious, which may be negative.

        That length is greater where chance explains the failures better.
        """
        if self.last_success is None:
            return len(self.streak) - (3 if self.has_gpu else 5)
        return len(self.streak) - (8 if self.has_gpu else 20)


class Health:
    """This follows the results of each device, and decides which devices are bad."""

    def __init__(self) -> None:
        self._devices: Dict[Hashable, _History] = {}
        self._suspects: Dict[Hashable, _History] = {}
        self._blamed: Dict[int, Hashable] = {}  # The tasks of all streaks, and where each failed first.

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def is_blamed_for(self, device: Hashable, task: int) -> bool:
        """Tell whether the task has failed at once on this GPU, which has had no success since."""
        return self._blamed.get(task) == device and self._devices[device].has_gpu

    def add(self, device: Hashable, has_gpu: bool) -> None:
        self._devices.setdefault(device, _History(has_gpu))

    def remove(self, device: Hashable) -> None:
        if device in self._devices:
            self._clear(device)
            del self._devices[device]

    def resting_until(self, device: Hashable) -> float:
        """Return the time before which the device gets no task.

        When all devices are failing, the tasks are to blame, and none rests.
        """
        history = self._suspects.get(device)
        if history is None or history.last_failure is None or len(self._suspects) == len(self._devices):
            return 0.0
        rest: float = _FIRST_REST_SECONDS * 2 ** min(history.excess, 20)
        return history.last_failure + min(rest, _LONGEST_REST_SECONDS)

    def record(self, device: Hashable, task: int, succeeded: bool, seconds: float, now: float) -> List[HealthDecision]:
        """Record how a task ended on a device, and return the decisions that follow."""
        history = self._devices.get(device)
        if history is None:
            return []
        self._weigh_rerun(device, task, succeeded)
        if succeeded:
            history.last_success = now
        else:
            history.last_failure = now
        if succeeded or seconds > _AT_ONCE_SECONDS:
            self._clear(device)
        elif len(history.streak) < _REMEMBERED_FAILURES:
            if not history.streak:
                history.streak_began = now
            history.streak[task] = None
            self._blamed.setdefault(task, device)
            if history.excess >= 0:
                self._suspects[device] = history
        return [decision for decision in map(self._decide, list(self._suspects)) if decision]

    def _weigh_rerun(self, ran_on: Hashable, task: int, succeeded: bool) -> None:
        """Use a task's result to clear, or to prove bad, another device on which it failed."""
        for device, suspect in list(self._suspects.items()):
            if suspect.trial == task and not succeeded:
                suspect.trial = None
                if self._is_witness(self._devices[ran_on], suspect):
                    self._clear(device)
        if succeeded:
            trials = [device for device, suspect in self._suspects.items() if suspect.trial == task]
            for device in {self._blamed.get(task, ran_on), *trials} - {ran_on}:
                self._devices[device].is_proved_bad = True

    def _decide(self, device: Hashable) -> Optional[HealthDecision]:
        """Decide to retire a suspect, or to try one of its tasks on a witness. Return None if it is too early."""
        suspect = self._suspects[device]
        witness = next((key for key, other in self._devices.items() if self._is_witness(other, suspect)), None)
        if witness is not None and suspect.is_proved_bad:
            decision = HealthDecision(list(suspect.streak), device, None)
            self.remove(device)
            return decision
        if witness is not None and suspect.trial is None:
            suspect.trial = list(suspect.streak)[-1]
            return HealthDecision([suspect.trial], device, witness)
        return None

    @staticmethod
    def _is_witness(other: _History, suspect: _History) -> bool:
        """Tell whether the other device has succeeded, and never failed, since the suspect's streak began."""
        return (other.last_failure or 0.0) < suspect.streak_began <= (other.last_success or 0.0)

    def _clear(self, device: Hashable) -> None:
        """Forget a device's streak, and any suspicion of it."""
        history = self._devices[device]
        for task in history.streak:
            if self._blamed.get(task) == device:
                del self._blamed[task]
        history.streak.clear()
        history.trial = None
        history.is_proved_bad = False
        self._suspects.pop(device, None)
