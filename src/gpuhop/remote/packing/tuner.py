"""A `Tuner` observes the GPUs of one model for the policy, and keeps the plan that they all follow."""

import math
from collections import defaultdict, deque
from typing import Deque, Dict, List, Optional, Sequence, Tuple

from ..jobdir.packing import Limit, Packing
from . import policy, throughput
from .gpu import Attempt, Gpu
from .peaks import Parameters, Peaks
from .policy import Observation, Plan
from .throughput import Comparison, Measure, Sample, Scatter

_SAMPLES_KEPT = 64
_STEPS_KEPT = 1024  # A few of each task, on many GPUs.
_LATEST_SAMPLES = 4
_WANTED_ERROR = 0.15
_OVERDUE = 3
_SECONDS_OF_STEPS = 0.8  # Ten polls of a log.
_MOST_SAMPLES_AWAITED = 16
_SHARE_OF_A_ROUND = 0.7
_SHORTEST_TRIAL_SECONDS = 0.2
_MOST_TIME_BEFORE_STEPS = 0.15  # Beyond this share of a task's time, its steps leave out too much of it.
_PATIENCE_SECONDS = 10.0  # Before tasks count as showing no progress.
_BUSY_WINDOW_SECONDS = 3.0

_Samples = Dict[Measure, Deque[Sample]]


class Tuner:
    """It keeps the samples of the best number apart from those of the number on trial."""

    def __init__(self, model: str, learned: Optional[Packing], now: float) -> None:
        """`learned` is where an earlier start of the job left off."""
        self.model = model
        self.gpus: List[Gpu] = []
        self.peaks = Peaks(learned.gpu_megabytes if learned else 0)
        self.plan = Plan()
        if learned:
            plan = Plan(learned.best, learned.best, learned.gain, learned.gain_error, limit=learned.limit)
            self.plan = policy.look_again(plan, 0.0)
        self._began = self._changed_at = now
        self._of_best = _no_samples()
        self._of_trial = _no_samples()
        self._scatter = dict.fromkeys(Measure, Scatter())  # Of the samples that have been dropped.
        self._latest: Deque[Sample] = deque(maxlen=_STEPS_KEPT)  # Of any measure, since the number last changed.
        self._has_seen_progress = False
        self._share_before_steps = 0.0

    def add_steps(self, sample: Optional[Sample]) -> None:
        if sample and self._share_before_steps <= _MOST_TIME_BEFORE_STEPS:
            self._add(Measure.STEPS, sample)

    def add_task(self, gpu: Gpu, attempt: Attempt, is_complete: bool, now: float) -> None:
        """Take in a task that has ended well. Unless it `is_complete`, it was stopped early on purpose."""
        self._has_seen_progress = True
        sample = gpu.sample_task(attempt, now)
        if sample and is_complete:
            self._add(Measure.TASKS, sample)
        elif is_complete and self.plan.number != self.plan.best and not self._of_best[Measure.TASKS]:
            # The trial began on the word of steps, and the tasks have turned out too short to be judged by those.
            self._of_best[Measure.TASKS].extend(filter(None, [attempt.at_speed_of(self._of_best[Measure.STEPS])]))
        if sample and attempt.steps:
            self._add(Measure.STEPS_OF_TASKS, sample._replace(series=attempt.steps.counter, work=attempt.steps.done))
        if is_complete and attempt.first_step_at and now > attempt.began.time:
            self._share_before_steps = (attempt.first_step_at - attempt.began.time) / (now - attempt.began.time)

    def crowded(self, tasks: int, limit: Limit, lost_seconds: float, now: float) -> None:
        """Lower the number, since a task has failed for being one of that many."""
        self._follow(policy.after_crowding(self.plan, tasks, limit, lost_seconds / len(self.gpus)), now)

    def update(self, waiting: int, next_task: Parameters, now: float) -> Optional[Comparison]:
        """Have the policy decide. `waiting` is for each GPU. If that ends a trial, return what the trial showed."""
        self.peaks.update(peak for gpu in self.gpus for peak in gpu.memory.running)
        for gpu in self.gpus:
            if len(gpu.attempts) > self.plan.number or (len(gpu.attempts) < self.plan.number and not waiting):
                gpu.measured_since = now
        seen = self._observe(waiting, next_task, now)
        former = self.plan
        if seen.change:
            self._drop(self._of_best)  # The latest too, which may have stood out by chance.
            self._latest.clear()
        self._follow(policy.decide(former, seen), now)
        return seen.comparison if self.plan != former else None

    def _add(self, measure: Measure, sample: Sample) -> None:
        self._has_seen_progress = True
        (self._of_best if self.plan.number == self.plan.best else self._of_trial)[measure].append(sample)
        self._latest.append(sample)

    def _follow(self, plan: Plan, now: float) -> None:
        former, self.plan = self.plan, plan
        if plan.best != former.best:
            self._drop(self._of_best)
        if plan.best == former.number != former.best:
            self._of_best, self._of_trial = self._of_trial, self._of_best
        if plan.number == plan.best != former.number:
            self._drop(self._of_trial)
        if plan.number != former.number:
            self._changed_at = now
            self._latest.clear()
            for gpu in self.gpus:
                gpu.measured_since = now

    def _drop(self, samples: _Samples) -> None:
        for measure in Measure:
            self._scatter[measure] = self._scatter[measure].including(samples[measure])
            samples[measure].clear()

    def _observe(self, waiting: int, next_task: Parameters, now: float) -> Observation:
        seen = Observation(now - self._began, now - self._changed_at, waiting, *self._most(next_task))
        if seen.seconds < _SHORTEST_TRIAL_SECONDS:
            return seen
        if self.plan.number != self.plan.best:
            has_whole_tasks = len(self._of_trial[Measure.TASKS]) > _LATEST_SAMPLES * self._fewest_tasks
            return seen._replace(has_whole_tasks=has_whole_tasks, comparison=self._compare(now))
        if not self._of_best[Measure.TASKS] and any(gpu.awaits_reading for gpu in self.gpus):
            return seen
        return seen._replace(
            tasks=self._mean_tasks(),
            has_whole_tasks=bool(self._of_best[Measure.TASKS]),
            change=self._change(now),
            busy_percent=self._busy_percent(now),
        )

    def _most(self, next_task: Parameters) -> Tuple[int, Limit]:
        """Return the most tasks that there is room for on a GPU, and what sets that."""
        by_limit = {
            Limit.SLOTS: max(len(gpu.slots) for gpu in self.gpus),
            Limit.GPU_MEMORY: max(gpu.fitting_in_memory(next_task) for gpu in self.gpus),
            Limit.HOST_MEMORY: max(host.fitting_in_memory(next_task) for host in {gpu.host for gpu in self.gpus}),
            Limit.CPUS: max(gpu.fitting_on_cpus() for gpu in self.gpus),
        }
        limit = min(by_limit, key=lambda each: by_limit[each])
        return max(by_limit[limit], 1), limit

    def _mean_tasks(self) -> Optional[float]:
        """Return the mean number of tasks on a GPU, or None until enough of them have been sampled."""
        samples = list(self._latest)[-max(self.plan.number, _LATEST_SAMPLES) :]
        has_whole_task = any(sample.series is None for sample in samples)
        if self._is_too_noisy() if has_whole_task else not self._has_enough_steps():
            return None
        return max(sum(sample.tasks for sample in samples) / len(samples), 1.0)

    def _has_enough_steps(self) -> bool:
        """Tell whether some task's steps have been timed for long enough at this number."""
        spans = defaultdict(list)
        for sample in self._latest:
            spans[sample.series].append(sample.seconds)
        return any(len(seconds) > 1 and sum(seconds) >= _SECONDS_OF_STEPS for seconds in spans.values())

    def _is_too_noisy(self) -> bool:
        """Tell whether the best number needs more whole tasks before another can be compared with it."""
        measures = [measure for measure in (Measure.TASKS, Measure.STEPS_OF_TASKS) if self._of_best[measure]]
        needed = (min(self._scatter[each].variance / _WANTED_ERROR**2, _MOST_SAMPLES_AWAITED) for each in measures)
        return all(len(self._of_best[each]) < count for each, count in zip(measures, needed))

    def _compare(self, now: float) -> Optional[Comparison]:
        """Return the most exact of the comparisons that the measures allow."""
        found = [self._compare_by(Measure.STEPS), self._compare_tasks(now)]
        if len(self._of_trial[Measure.STEPS_OF_TASKS]) >= self._fewest_tasks:
            found.append(self._compare_by(Measure.STEPS_OF_TASKS))
        return min(filter(None, found), key=lambda each: each.error, default=None)

    def _compare_by(self, measure: Measure) -> Optional[Comparison]:
        return throughput.compare(self._of_best[measure], self._of_trial[measure], self._scatter[measure])

    @property
    def _fewest_tasks(self) -> int:
        """A trial is not kept on the word of fewer tasks than this."""
        return math.ceil(self.plan.number * _SHARE_OF_A_ROUND)

    def _compare_tasks(self, now: float) -> Optional[Comparison]:
        before, ended = self._of_best[Measure.TASKS], self._of_trial[Measure.TASKS]
        if not before:
            return None
        soonest = _median_seconds(before) * min(self.plan.number / self.plan.best, 1)
        due = now - (_median_seconds(ended) if ended else soonest)
        running = (gpu.sample_task(attempt, now) for gpu in self.gpus for attempt in gpu.attempts.values())
        found = throughput.compare_tasks(before, ended, list(filter(None, running)), due, self._scatter[Measure.TASKS])
        return found and found._replace(is_upper_bound=found.is_upper_bound or found.samples < self._fewest_tasks)

    def _change(self, now: float) -> Optional[float]:
        """Return by what factor the progress at the best number has changed, if it clearly has."""
        latest = max(self.plan.best, _LATEST_SAMPLES)
        ages = sorted(now - attempt.began.time for gpu in self.gpus for attempt in gpu.attempts.values())
        ended = self._of_best[Measure.TASKS]
        if len(ended) >= latest and len(ages) > 1:  # Tasks that have slowed down show it long before they end.
            slowdown = ages[(len(ages) - 1) // 2] / max(sample.seconds for sample in ended)
            if slowdown > _OVERDUE:
                return 1 / slowdown
        changes = (throughput.change(list(self._of_best[each]), latest, self._scatter[each]) for each in Measure)
        return next(filter(None, changes), None)

    def _busy_percent(self, now: float) -> Optional[float]:
        """Return the mean utilisation of late, if tasks have long shown no progress at this number."""
        window = max(_BUSY_WINDOW_SECONDS, (now - self._began) / 10)
        if self._has_seen_progress or now - self._began < _PATIENCE_SECONDS or now - self._changed_at < window:
            return None
        percents = [percent for gpu in self.gpus for time, percent in gpu.busy_percents if time > now - window]
        # A task that is still starting leaves its GPU idle, and would pass for a light one.
        return sum(percents) / len(percents) if percents and percents[0] else None


def _no_samples() -> _Samples:
    return {measure: deque(maxlen=_STEPS_KEPT if measure is Measure.STEPS else _SAMPLES_KEPT) for measure in Measure}


def _median_seconds(samples: Sequence[Sample]) -> float:
    return sorted(sample.seconds for sample in samples)[len(samples) // 2]
