"""`Evidence` keeps the samples of the best number apart from those of the number on trial, and weighs them."""

import math
from collections import defaultdict, deque
from typing import Deque, Dict, List, Optional, Sequence

from . import throughput
from .gpu import Attempt
from .policy import Plan
from .throughput import Comparison, Measure, Sample, Scatter

_TASKS_KEPT = 64
_STEPS_KEPT = 1024  # A few of each task, on many GPUs.
_FEWEST_LATEST = 4
_SHARE_OF_A_ROUND = 0.7  # A round is as many tasks as run on a GPU at once.
_MOST_ROUNDS_WITHOUT_COMPARISON = 4
_SECONDS_OF_STEPS = 0.8  # Ten polls of a log.
_WANTED_ERROR = 0.15
_MOST_TASKS_AWAITED = 16
_OVERDUE = 3  # Times the longest task so far.
_FAR_OVERDUE = 5  # The same, on top of what taking turns explains. No published pair of jobs loses as much.
_MOST_TIME_BEFORE_STEPS = 0.15  # Beyond this share of a task's time, its steps leave out too much of it.

_Samples = Dict[Measure, Deque[Sample]]


class Evidence:
    """This is what the GPUs of one model have got done. It must be told of each change of the plan."""

    def __init__(self, plan: Plan) -> None:
        self.has_seen_progress = False
        self._number, self._best = plan.number, plan.best
        self._of_best = _no_samples()
        self._of_trial = _no_samples()
        self._scatter = dict.fromkeys(Measure, Scatter())  # Of the samples that have been dropped.
        self._latest: Deque[Sample] = deque(maxlen=_STEPS_KEPT)  # Of any measure, since the number last changed.
        self._share_before_steps = 0.0

    @property
    def has_whole_tasks(self) -> bool:
        """Tell whether tasks have run from start to end at the best number."""
        return bool(self._of_best[Measure.TASKS])

    @property
    def is_trial_long(self) -> bool:
        return len(self._of_trial[Measure.TASKS]) > _MOST_ROUNDS_WITHOUT_COMPARISON * self._fewest_tasks

    def follow(self, plan: Plan) -> None:
        """Keep the samples that are of use under a new plan."""
        if plan.best != self._best:
            self._drop(self._of_best)
            if plan.best == self._number:
                self._of_best, self._of_trial = self._of_trial, self._of_best
        if plan.number != self._number:
            self._drop(self._of_trial)
            self._latest.clear()
        self._number, self._best = plan.number, plan.best

    def start_afresh(self) -> None:
        """Drop all samples of the best number. The latest may have stood out by chance, so they go too."""
        self._drop(self._of_best)
        self._latest.clear()
        self.has_seen_progress, self._share_before_steps = False, 0.0

    def add_steps(self, sample: Sample) -> None:
        if self._share_before_steps <= _MOST_TIME_BEFORE_STEPS:
            self._add(Measure.STEPS, sample)

    def add_task(self, attempt: Attempt, sample: Optional[Sample], is_complete: bool, now: float) -> None:
        """Take in a task that has ended well. Unless it `is_complete`, it was stopped early on purpose."""
        self.has_seen_progress = True
        if sample and is_complete:
            self._add(Measure.TASKS, sample)
        elif is_complete and self._number != self._best and not self.has_whole_tasks:
            # The trial began on the word of steps, and the tasks have turned out too short to be judged by those.
            self._of_best[Measure.TASKS].extend(filter(None, [attempt.at_speed_of(self._of_best[Measure.STEPS])]))
        if sample and attempt.steps:
            self._add(Measure.STEPS_OF_TASKS, sample._replace(series=attempt.steps.counter, work=attempt.steps.done))
        if is_complete and attempt.first_step_at and now > attempt.began.time:
            self._share_before_steps = (attempt.first_step_at - attempt.began.time) / (now - attempt.began.time)

    def mean_tasks(self) -> Optional[float]:
        """Return the mean number of tasks on a GPU of late, or None until there are samples enough for a trial."""
        samples = list(self._latest)[-max(self._number, _FEWEST_LATEST) :]
        has_whole_task = any(sample.series is None for sample in samples)
        if not (self._has_enough_tasks() if has_whole_task else self._has_enough_steps()):
            return None
        return max(sum(sample.tasks for sample in samples) / len(samples), 1.0)

    def compare(self, running: List[Sample], now: float) -> Optional[Comparison]:
        """Compare the number on trial with the best, by the most exact measure. `running` are unfinished tasks."""
        found = [self._compare_by(Measure.STEPS), self._compare_tasks(running, now)]
        if len(self._of_trial[Measure.STEPS_OF_TASKS]) >= self._fewest_tasks:
            found.append(self._compare_by(Measure.STEPS_OF_TASKS))
        return min(filter(None, found), key=lambda each: each.error, default=None)

    def change(self, ages: List[float], running: int) -> Optional[float]:
        """Return the factor by which progress at the best number has changed, if it has.

        `ages` are those of the running tasks, of which the fullest GPU has `running`.
        """
        latest, ended = max(self._best, _FEWEST_LATEST), self._of_best[Measure.TASKS]
        if ended and len(ages) > 1:  # Tasks that have slowed down show it long before they end.
            slowdown = sorted(ages)[(len(ages) - 1) // 2] / max(sample.seconds for sample in ended)
            is_well_known = len(ended) >= latest and running <= self._best
            if slowdown > (_OVERDUE if is_well_known else _FAR_OVERDUE * max(running / self._best, 1)):
                return 1 / slowdown
        changes = (throughput.change(list(self._of_best[each]), latest, self._scatter[each]) for each in Measure)
        return next(filter(None, changes), None)

    @property
    def _fewest_tasks(self) -> int:
        """A trial is not kept on the word of fewer tasks than this."""
        return math.ceil(self._number * _SHARE_OF_A_ROUND)

    def _add(self, measure: Measure, sample: Sample) -> None:
        self.has_seen_progress = True
        (self._of_best if self._number == self._best else self._of_trial)[measure].append(sample)
        self._latest.append(sample)

    def _drop(self, samples: _Samples) -> None:
        for measure in Measure:
            self._scatter[measure] = self._scatter[measure].including(samples[measure])
            samples[measure].clear()

    def _has_enough_steps(self) -> bool:
        spans = defaultdict(list)
        for sample in self._latest:
            spans[sample.series].append(sample.seconds)
        return any(len(seconds) > 1 and sum(seconds) >= _SECONDS_OF_STEPS for seconds in spans.values())

    def _has_enough_tasks(self) -> bool:
        """Tell whether the best number has whole tasks enough for how much they scatter."""
        for measure in (Measure.TASKS, Measure.STEPS_OF_TASKS):
            needed = min(self._scatter[measure].variance / _WANTED_ERROR**2, _MOST_TASKS_AWAITED)
            if len(self._of_best[measure]) >= max(needed, 1):
                return True
        return False

    def _compare_by(self, measure: Measure) -> Optional[Comparison]:
        return throughput.compare(self._of_best[measure], self._of_trial[measure], self._scatter[measure])

    def _compare_tasks(self, running: List[Sample], now: float) -> Optional[Comparison]:
        before, ended = self._of_best[Measure.TASKS], self._of_trial[Measure.TASKS]
        if not before:
            return None
        soonest = _median_seconds(before) * min(self._number / self._best, 1)
        due = now - (_median_seconds(ended) if ended else soonest)
        found = throughput.compare_tasks(before, ended, running, due, self._scatter[Measure.TASKS])
        return found and found._replace(is_upper_bound=found.is_upper_bound or found.samples < self._fewest_tasks)


def _no_samples() -> _Samples:
    return {measure: deque(maxlen=_STEPS_KEPT if measure is Measure.STEPS else _TASKS_KEPT) for measure in Measure}


def _median_seconds(samples: Sequence[Sample]) -> float:
    return sorted(sample.seconds for sample in samples)[len(samples) // 2]
