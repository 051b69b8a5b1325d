"""Keep one bad GPU from eating the queue, without blaming a good one for bad tasks.

A device on which several tasks in a row fail at once is a suspect, and rests ever longer between tasks.
Once another device has had nothing but success meanwhile, one of those tasks is tried elsewhere. If it
succeeds, the suspect is retired and its other failures run again. If it fails too, the suspect is cleared.
"""

from typing import Dict, Hashable, List, NamedTuple, Optional

_AT_ONCE_SECONDS = 30.0
_FIRST_REST_SECONDS = 0.5
_LONGEST_REST_SECONDS = 600.0
_REMEMBERED_FAILURES = 1000


class Verdict(NamedTuple):
    rerun: List[int]
    suspect: Hashable
    retire: bool  # Otherwise `rerun` is the trial, and must not run on the suspect.


class _History:
    def __init__(self, has_gpu: bool) -> None:
        self.has_gpu = has_gpu
        self.streak: Dict[int, None] = {}  # Tasks, in order.
        self.streak_began = 0.0
        self.last_success: Optional[float] = None
        self.last_failure: Optional[float] = None
        self.trial: Optional[int] = None

    @property
    def excess(self) -> int:
        """From 0 up once the streak is suspicious. That takes longer where chance explains it better."""
        if self.last_success is None:
            return len(self.streak) - (3 if self.has_gpu else 5)
        return len(self.streak) - (8 if self.has_gpu else 20)


class Health:
    def __init__(self) -> None:
        self._devices: Dict[Hashable, _History] = {}
        self._suspects: Dict[Hashable, _History] = {}

    def add(self, device: Hashable, has_gpu: bool) -> None:
        self._devices.setdefault(device, _History(has_gpu))

    def remove(self, device: Hashable) -> None:
        self._devices.pop(device, None)
        self._suspects.pop(device, None)

    def resting_until(self, device: Hashable) -> float:
        """When all devices are failing, the tasks are to blame, and none rests."""
        history = self._suspects.get(device)
        if history is None or history.last_failure is None or len(self._suspects) == len(self._devices):
            return 0.0
        rest: float = _FIRST_REST_SECONDS * 2 ** min(history.excess, 20)
        return history.last_failure + min(rest, _LONGEST_REST_SECONDS)

    def record(self, device: Hashable, task: int, succeeded: bool, seconds: float, now: float) -> List[Verdict]:
        history = self._devices.get(device)
        if history is None:
            return []
        verdicts = self._conclude_trials(device, task, succeeded)
        if succeeded:
            history.last_success = now
            self._clear(device)
            return verdicts + self._begin_trials(history)
        history.last_failure = now
        if seconds > _AT_ONCE_SECONDS:
            self._clear(device)
        elif len(history.streak) < _REMEMBERED_FAILURES:
            if not history.streak:
                history.streak_began = now
            history.streak[task] = None
            if history.excess >= 0:
                self._suspects[device] = history
                for witness in self._devices.values():
                    verdicts += self._begin_trials(witness)
        return verdicts

    def _begin_trials(self, witness: _History) -> List[Verdict]:
        verdicts = []
        for device, suspect in self._suspects.items():
            began = suspect.streak_began
            if suspect.trial is None and (witness.last_failure or 0.0) < began <= (witness.last_success or 0.0):
                suspect.trial = list(suspect.streak)[-1]
                verdicts.append(Verdict([suspect.trial], device, retire=False))
        return verdicts

    def _conclude_trials(self, ran_on: Hashable, task: int, succeeded: bool) -> List[Verdict]:
        verdicts = []
        for device, suspect in list(self._suspects.items()):
            if suspect.trial == task and device != ran_on:
                if succeeded:
                    verdicts.append(Verdict([t for t in suspect.streak if t != task], device, retire=True))
                    self.remove(device)
                else:
                    self._clear(device)
        return verdicts

    def _clear(self, device: Hashable) -> None:
        history = self._devices[device]
        history.streak.clear()
        history.trial = None
        self._suspects.pop(device, None)
