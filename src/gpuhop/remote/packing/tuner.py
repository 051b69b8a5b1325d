"""A `Tuner` observes the GPUs of one model for the policy, and keeps the plan that they all follow."""

from typing import List, Optional, Tuple

from ..jobdir.packing import Limit, Packing
from . import policy
from .evidence import Evidence
from .gpu import Gpu
from .peaks import Parameters, Peaks
from .policy import Observation, Plan
from .throughput import Comparison

_SHORTEST_TRIAL_SECONDS = 0.2
_PATIENCE_SECONDS = 10.0  # Before tasks count as showing no progress.
_BUSY_WINDOW_SECONDS = 3.0


class Tuner:
    """What one of its GPUs shows counts for them all."""

    def __init__(self, model: str, learned: Optional[Packing], now: float) -> None:
        """`learned` is where an earlier start of the job left off."""
        self.model = model
        self.gpus: List[Gpu] = []
        self.peaks = Peaks(learned.gpu_megabytes if learned else 0)
        self.plan = Plan()
        if learned:
            plan = Plan(learned.best, learned.best, learned.gain, learned.gain_error, limit=learned.limit)
            self.plan = policy.look_again(plan, 0.0)
        self.evidence = Evidence(self.plan)
        self._began = self._changed_at = now

    def crowded(self, tasks: int, limit: Limit, lost_seconds: float, now: float) -> None:
        """Lower the number, since a task has failed for being one of that many."""
        self._follow(
            policy.after_crowding(self.plan, tasks, limit, lost_seconds / len(self.gpus), now - self._began), now
        )

    def update(self, waiting: int, next_task: Parameters, now: float) -> Optional[Comparison]:
        """Have the policy decide. `waiting` is for each GPU. If that ends a trial, return what the trial showed."""
        self.peaks.update(peak for gpu in self.gpus for peak in gpu.memory.running)
        for gpu in self.gpus:
            if len(gpu.attempts) > self.plan.number or (len(gpu.attempts) < self.plan.number and not waiting):
                gpu.measured_since = now
        former, seen = self.plan, self._observe(waiting, next_task, now)
        if seen.change:
            self.evidence.start_afresh()
        self._follow(policy.decide(former, seen), now)
        return seen.comparison if self.plan != former else None

    def _follow(self, plan: Plan, now: float) -> None:
        if plan.number != self.plan.number:
            self._changed_at = now
            for gpu in self.gpus:
                gpu.measured_since = now
        self.plan = plan
        self.evidence.follow(plan)

    def _observe(self, waiting: int, next_task: Parameters, now: float) -> Observation:
        evidence = self.evidence
        seen = Observation(now - self._began, now - self._changed_at, waiting, *self._most(next_task))
        if seen.seconds < _SHORTEST_TRIAL_SECONDS:
            return seen
        attempts = [(gpu, attempt) for gpu in self.gpus for attempt in gpu.attempts.values()]
        if self.plan.number != self.plan.best:
            running = list(filter(None, (gpu.sample_task(attempt, now) for gpu, attempt in attempts)))
            return seen._replace(comparison=evidence.compare(running, now), is_trial_long=evidence.is_trial_long)
        if not evidence.has_whole_tasks and any(gpu.awaits_reading for gpu in self.gpus):
            return seen
        running_most = max(len(gpu.attempts) for gpu in self.gpus)
        return seen._replace(
            running=running_most,
            tasks=evidence.mean_tasks(),
            has_whole_tasks=evidence.has_whole_tasks,
            change=evidence.change([now - attempt.began.time for _, attempt in attempts], running_most),
            busy_percent=None if evidence.has_seen_progress else self._busy_percent(now),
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

    def _busy_percent(self, now: float) -> Optional[float]:
        """Return the mean utilisation of late, once the number has been in force for long enough."""
        window = max(_BUSY_WINDOW_SECONDS, (now - self._began) / 10)
        if now - self._began < _PATIENCE_SECONDS or now - self._changed_at < window:
            return None
        percents = [percent for gpu in self.gpus for time, percent in gpu.busy_percents if time > now - window]
        # A task that is still starting leaves its GPU idle, and would pass for a light one.
        return sum(percents) / len(percents) if percents and percents[0] else None
