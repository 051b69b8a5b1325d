"""These classes follow the tasks on one GPU and on one host, and turn what they do into samples."""

import math
from collections import deque
from typing import Deque, Dict, Hashable, List, NamedTuple, Optional, Sequence, Set, Tuple

from ..metrics.steps import Steps
from .memory import Memory
from .peaks import Parameters, Peaks
from .throughput import Sample

_SHORTEST_SAMPLE_SECONDS = 0.25
_SAMPLES_PER_AGE = 20  # A task that took a minute to start is not judged by a second.
_SHARE_UNDER_PLAN = 0.75  # Of a task's time, for it to speak for the number in force.
_CPU_WINDOW_SECONDS = 1.0
_CPU_SLACK = 0.1  # Of a task.


class TaskClock:
    """This adds up the seconds for which tasks have run, so that the mean number in any span can be worked out."""

    def __init__(self) -> None:
        self.tasks = 0
        self._seconds = 0.0
        self._changed_at = 0.0

    def read(self, now: float) -> float:
        return self._seconds + self.tasks * (now - self._changed_at)

    def add(self, tasks: int, now: float) -> None:
        self._seconds, self._changed_at = self.read(now), now
        self.tasks += tasks


class _Mark(NamedTuple):
    """A mark is the beginning of a span."""

    time: float
    task_seconds: float


class Attempt:
    """This is one run of a task that has not ended yet."""

    def __init__(self, task: int, parameters: Parameters, began: _Mark, starts_worker: bool) -> None:
        self.task = task
        self.parameters = parameters
        self.began = began
        self.starts_worker = starts_worker  # Then it pays for a start that the calls after it are spared.
        self.steps: Optional[Steps] = None
        self.first_step_at: Optional[float] = None
        self.first_steps: Dict[str, float] = {}  # By counter.
        self.span: Optional[Tuple[_Mark, Steps]] = None  # The beginning of its next sample of steps.
        self.most_on_gpu = 1  # The most tasks and idle workers that there have been at once, with itself.
        self.most_on_host = 1

    @property
    def series(self) -> Hashable:
        """This names its samples of steps."""
        return self.task, self.began.time, self.steps and self.steps.counter

    def at_speed_of(self, samples: Sequence[Sample]) -> Optional[Sample]:
        """Return the whole task as it would have run, had it taken all its steps as fast as in those samples."""
        own = [sample for sample in samples if sample.series == self.series]
        if not (own and self.steps and self.first_step_at):
            return None
        seconds_per_step = sum(sample.seconds for sample in own) / sum(sample.work for sample in own)
        steps = self.steps.done - self.first_steps[self.steps.counter]
        seconds = self.first_step_at - self.began.time + steps * seconds_per_step
        return Sample(None, self.began.time, seconds, 1.0, own[-1].tasks)


class Host:
    """A host is one node's memory and CPUs."""

    def __init__(self, peaks: Peaks) -> None:
        self.memory = Memory(peaks)
        self.clock = TaskClock()
        self.gpus: List[Gpu] = []
        self.cores = math.inf
        self._cpu_readings: Deque[Tuple[_Mark, float]] = deque()

    @property
    def cores_per_task(self) -> float:
        """This is how many cores a task has lately kept busy, or 0 if that is unknown."""
        if not self._cpu_readings:
            return 0.0
        (first, before), (last, after) = self._cpu_readings[0], self._cpu_readings[-1]
        task_seconds = last.task_seconds - first.task_seconds
        return max(after - before, 0.0) / task_seconds if task_seconds else 0.0

    def fitting_in_memory(self, next_task: Parameters) -> int:
        """Return how many tasks its memory holds for each GPU: those that run, and more like the next."""
        room = self.memory.room(next_task, [slot for gpu in self.gpus for slot in gpu.idle_slots])
        return math.ceil((self.clock.tasks + room) / len(self.gpus))

    def forget_readings(self) -> None:
        self._cpu_readings.clear()
        self.memory.forget_readings()
        for gpu in self.gpus:
            gpu.memory.forget_readings()
            gpu.memory_read_at = math.inf

    def read_cpus(self, cpu_seconds: float, now: float) -> None:
        readings = self._cpu_readings
        readings.append((_Mark(now, self.clock.read(now)), cpu_seconds))
        while len(readings) > 2 and now - readings[1][0].time >= _CPU_WINDOW_SECONDS:
            readings.popleft()


class Gpu:
    """This is the GPU, or the GPUs, that some slots share."""

    def __init__(self, host: Host, model: str, cores: Optional[int], peaks: Peaks) -> None:
        """`cores` is the number that its tasks are bound to."""
        self.host = host
        self.model = model
        self.memory = Memory(peaks)
        self.slots: List[int] = []
        self.attempts: Dict[int, Attempt] = {}  # By slot.
        self.idle_workers: Set[int] = set()  # The slots on which a worker waits for a call, or is on its way out.
        self.measured_since = 0.0  # From when it has run as many tasks as the plan says, or as fit.
        self.busy_percents: Deque[Tuple[float, float]] = deque(maxlen=100)  # Each with its time.
        self.memory_read_at = math.inf  # So that nothing waits for readings that a GPU does not give.
        self.bound_cores = cores
        self._clock = TaskClock()

    @property
    def occupants(self) -> int:
        return len(self.attempts) + len(self.idle_workers)

    @property
    def idle_slots(self) -> List[int]:
        return [slot for slot in self.slots if slot not in self.attempts]

    @property
    def awaits_reading(self) -> bool:
        """Tell whether a task has taken its first step, and so claimed its memory, since that was last read."""
        return any((each.first_step_at or 0.0) > self.memory_read_at for each in self.attempts.values())

    def fitting_in_memory(self, next_task: Parameters) -> int:
        """Return how many tasks its memory holds: those that run, and more like the next."""
        return len(self.attempts) + self.memory.room(next_task, self.idle_slots)

    def fitting_on_cpus(self) -> int:
        """Return how many tasks it takes to keep its share of the cores busy."""
        cores, each = min(self.host.cores / len(self.host.gpus), self.bound_cores or math.inf), self.host.cores_per_task
        return math.ceil(min(cores / each - _CPU_SLACK, len(self.slots))) if each else len(self.slots)

    def start(self, slot: int, task: int, parameters: Parameters, starts_worker: bool, now: float) -> None:
        self.idle_workers.discard(slot)
        self.attempts[slot] = Attempt(task, parameters, self._mark(now), starts_worker)
        self._clock.add(1, now)
        self.host.clock.add(1, now)
        on_host = sum(gpu.occupants for gpu in self.host.gpus)
        for attempt in self.attempts.values():
            attempt.most_on_gpu = max(attempt.most_on_gpu, self.occupants)
        for attempt in (attempt for gpu in self.host.gpus for attempt in gpu.attempts.values()):
            attempt.most_on_host = max(attempt.most_on_host, on_host)

    def end(self, slot: int, now: float) -> None:
        self._clock.add(-1, now)
        self.host.clock.add(-1, now)
        if self.attempts.pop(slot).starts_worker:
            self.measured_since = now

    def sample_task(self, attempt: Attempt, now: float) -> Optional[Sample]:
        """Return a task's whole time so far as one unit of work, unless that says little of the number in force."""
        seconds = now - attempt.began.time
        if seconds <= 0 or now - self.measured_since < _SHARE_UNDER_PLAN * seconds:
            return None
        if any(each.starts_worker for each in self.attempts.values()):
            return None
        return self._sample(None, attempt.began, 1.0, now)

    def sample_steps(self, slot: int, steps: Steps, now: float) -> Optional[Sample]:
        """Take in a task's progress, and return a sample if one is complete."""
        if not steps.has_results and self.memory.is_unused_by(slot):  # Preparing data says nothing of the GPU.
            return None
        attempt = self.attempts[slot]
        attempt.steps = steps
        attempt.first_steps.setdefault(steps.counter, steps.done)
        if attempt.first_step_at is None:
            attempt.first_step_at = now
        began, before = attempt.span or (None, steps)
        # A neighbour that has yet to take its first step does not compete for the GPU.
        valid_since = max(self.measured_since, *(each.first_step_at or math.inf for each in self.attempts.values()))
        sample = None
        if began and began.time >= valid_since and before.counter == steps.counter:
            shortest = max((now - attempt.began.time) / _SAMPLES_PER_AGE, _SHORTEST_SAMPLE_SECONDS)
            if now - began.time < shortest or steps.done <= before.done:
                return None
            sample = self._sample(attempt.series, began, steps.done - before.done, now)
        attempt.span = self._mark(now), steps
        return sample

    def _mark(self, now: float) -> _Mark:
        return _Mark(now, self._clock.read(now))

    def _sample(self, series: Hashable, began: _Mark, work: float, now: float) -> Sample:
        seconds = now - began.time
        return Sample(series, began.time, seconds, work, (self._clock.read(now) - began.task_seconds) / seconds)
