"""A simulated sweep on simulated GPUs, with seeded noise, which drives the real `Packer`. No process runs.

A task starts up on a CPU, and then takes its steps on the GPU. A workload says how much a GPU does in all when n tasks
compute on it, and they share that evenly. A task that asks for more memory than is left dies.
"""

import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from gpuhop.remote.jobdir.packing import MOST_TASKS, Limit
from gpuhop.remote.metrics.steps import Steps
from gpuhop.remote.packing.packer import Packer
from gpuhop.remote.packing.readings import DeviceReading, MemoryReading, NodeReading, SlotUse

CARD_MEGABYTES = 80_000
LOG_POLL_SECONDS = 0.08
TICKS_PER_TASK = 50


def every_task(value):
    return lambda task: value


def scales_to(most):
    return lambda n: min(n, most)


def slower_past(most, loss=0.15):
    return lambda n: n if n <= most else most / (1 + loss * (n - most))


def loses(n):
    return 1 if n == 1 else 0.75 / n**0.15


@dataclass(frozen=True)
class Workload:
    """`throughput`, `megabytes`, `length` and `parameters` each take a task's number."""

    throughput: Callable
    tasks: int = 200
    seconds: float = 0.5  # Of a usual task, alone.
    start_up: float = 0.05  # Its share of that.
    steps: int = 0  # How often a task reports a step.
    noise: float = 0.05  # The deviation of a task's length, and of its speed from moment to moment.
    length: Callable = lambda task: 1
    megabytes: Callable = lambda task: 1000
    peak_at: float = 0  # The share of its work before which a task holds only a fifth of its peak.
    parameters: Callable = lambda task: {"seed": str(task)}
    cores: int = 64
    cores_per_task: float = 0.5
    busy_percent: float = 90  # What one task makes the GPU read.
    gpus: int = 1
    readings: str = "processes"  # Or "device", or "none".
    reading_seconds: float = 0.1


@dataclass
class Result:
    seconds: float = 0
    failed: int = 0
    reruns: int = 0
    decisions: list = field(default_factory=list)  # Each is a time and a `Packing`.
    rates: list = field(default_factory=list)  # Each is a time, and the work done then as a multiple of one task's.


class _Task:
    def __init__(self, number, work, workload):
        self.number = number
        self.start_up = workload.seconds * workload.start_up
        self.work = work
        self.done = 0.0
        self.reported = 0
        self.megabytes = 0
        self.speed = 1.0


class Simulation:
    """One sweep. With `fixed` it runs that many tasks on each GPU, and otherwise as many as the packer says."""

    def __init__(self, workload, seed, fixed=None, learned=None):
        self.workload = workload
        self.fixed = fixed
        self.random = random.Random(seed)
        usual = workload.seconds * (1 - workload.start_up)
        self.work = [usual * workload.length(task) * self.jitter() for task in range(workload.tasks)]
        self.queue = deque(range(workload.tasks))
        self.now = self.cpu_seconds = self.read_at = self.polled_at = 0.0
        self.result = Result()
        self.packer = Packer(learned or {})
        self.gpus = [self.packer.add_gpu(0, "card", None, 0.0) for _ in range(workload.gpus)]
        for number, gpu in enumerate(self.gpus):
            gpu.slots += range(number * MOST_TASKS, (number + 1) * MOST_TASKS)
        self.running = {gpu: {} for gpu in self.gpus}

    def jitter(self):
        return self.random.lognormvariate(0, self.workload.noise)

    def run(self):
        tick = self.workload.seconds / TICKS_PER_TASK
        if self.workload.steps:
            tick = min(tick, LOG_POLL_SECONDS)
        self.read()
        while self.queue or any(self.running.values()):
            self.dispatch()
            self.now += tick
            self.advance(tick)
            if self.now - self.read_at >= self.workload.reading_seconds:
                self.read()
        self.result.seconds = self.now
        return self.result

    def dispatch(self):
        parameters = self.workload.parameters
        if not self.fixed:
            changed = self.packer.update(len(self.queue), parameters(self.queue[0]) if self.queue else {}, self.now)
            self.result.decisions += [(self.now, each) for each in changed]
        while self.queue:
            number = self.queue[0]
            gpus = sorted(self.gpus, key=lambda gpu: len(self.running[gpu]))
            places = ((gpu, slot) for gpu in gpus for slot in [self.idle_slot(gpu)] if self.fits(gpu, slot, number))
            gpu, slot = next(places, (None, None))
            if gpu is None:
                return
            self.running[gpu][slot] = _Task(self.queue.popleft(), self.work[number], self.workload)
            if not self.fixed:
                self.packer.started(gpu, slot, number, parameters(number), False, self.now)

    def idle_slot(self, gpu):
        return next((slot for slot in gpu.slots if slot not in self.running[gpu]), None)

    def fits(self, gpu, slot, number):
        if self.fixed:
            return len(self.running[gpu]) < self.fixed
        parameters = self.workload.parameters(number)
        return not (self.packer.is_full(gpu) or self.packer.obstacle(gpu, slot, number, parameters))

    def advance(self, seconds):
        workload = self.workload
        tasks = [task for running in self.running.values() for task in running.values()]
        wanted = sum(1 if task.start_up > 0 else workload.cores_per_task for task in tasks)
        # Tasks that outnumber the cores also lose a little to switching.
        cpu_share = min(workload.cores / wanted, 1) ** 1.05 if wanted else 1
        self.cpu_seconds += min(wanted, workload.cores) * seconds
        polls = self.now - self.polled_at >= LOG_POLL_SECONDS
        if polls:
            self.polled_at = self.now
        rate = 0
        for gpu, running in self.running.items():
            computing = sum(task.start_up <= 0 for task in running.values())
            for slot, task in list(running.items()):
                if task.start_up > 0:
                    task.start_up -= seconds * cpu_share
                    continue
                if self.random.random() < 0.1:
                    task.speed = self.jitter()
                speed = min(workload.throughput(task.number)(computing) / computing, cpu_share) * task.speed
                task.done += seconds * speed
                rate += speed
                self.step(gpu, slot, task, polls)
        self.result.rates.append((self.now, rate / workload.gpus))

    def step(self, gpu, slot, task, polls):
        workload, running = self.workload, self.running[gpu]
        peak = workload.megabytes(task.number)
        task.megabytes = peak if task.done >= workload.peak_at * task.work else peak / 5
        steps = math.floor(workload.steps * task.done / (workload.seconds * (1 - workload.start_up)))
        if sum(each.megabytes for each in running.values()) > CARD_MEGABYTES:
            self.end(gpu, slot, "failed")
            return
        if (polls or task.done >= task.work) and steps > task.reported and not self.fixed:
            task.reported = steps
            self.packer.progressed(gpu, slot, Steps("step", steps), self.now)
        if task.done >= task.work:
            self.end(gpu, slot, "succeeded")

    def end(self, gpu, slot, outcome):
        task = self.running[gpu].pop(slot)
        runs_again = False
        if not self.fixed:
            runs_again = outcome == "failed" and self.packer.plan_rerun(gpu, slot, Limit.GPU_MEMORY, False, self.now)
            self.packer.ended(gpu, slot, outcome, runs_again, self.now)
        if runs_again:
            self.queue.append(task.number)
            self.result.reruns += 1
        elif outcome == "failed":
            self.result.failed += 1

    def read(self):
        self.read_at = self.now
        devices = []
        for number, running in enumerate(self.running.values()):
            uses = [SlotUse(slot, task.number, task.megabytes) for slot, task in running.items()]
            by_slot = uses if self.workload.readings == "processes" else None
            memory = MemoryReading(CARD_MEGABYTES, sum(use.megabytes for use in uses), by_slot)
            computing = sum(task.start_up <= 0 for task in running.values())
            devices.append(DeviceReading(number, memory, min(self.workload.busy_percent * computing, 100)))
        devices = [] if self.workload.readings == "none" else devices
        reading = NodeReading(devices, None, self.workload.cores, self.cpu_seconds)
        self.packer.read(0, dict(enumerate(self.gpus)), reading, self.now)
