"""A `Packer` says whether a task may start on a GPU, and learns from all that the tasks do."""

import math
from typing import Dict, List, Mapping, Optional, Set

from ..jobdir.packing import Limit, Packing
from ..metrics.steps import Steps
from .gpu import Gpu, Host
from .peaks import Parameters, Peaks
from .readings import NodeReading
from .reruns import Reruns
from .throughput import Comparison
from .tuner import Tuner

_LIKELY_NUMBER = 8


class Packer:
    """The runner and the simulator both drive this. Every call is told the time."""

    def __init__(self, learned: Mapping[str, Packing]) -> None:
        """`learned` has, for each model of GPU, where an earlier start left off."""
        self._learned = learned
        self._tuners: Dict[str, Tuner] = {}
        self._hosts: Dict[int, Host] = {}
        self._host_peaks = Peaks(max((each.host_megabytes for each in learned.values()), default=0))
        self._reruns = Reruns()
        self._reported: Dict[str, object] = {}

    def add_gpu(self, node: int, model: str, cores: Optional[int], now: float) -> Gpu:
        """Return a new GPU, which has no slots yet. GPUs of one model follow one plan."""
        if model not in self._tuners:
            self._tuners[model] = Tuner(model, self._learned.get(model), now)
        tuner, host = self._tuners[model], self._hosts.setdefault(node, Host(self._host_peaks))
        gpu = Gpu(host, model, cores, tuner.peaks)
        tuner.gpus.append(gpu)
        host.gpus.append(gpu)
        return gpu

    def remove_gpu(self, gpu: Gpu) -> None:
        """Place no more tasks on a GPU."""
        for gpus in (self._tuners[gpu.model].gpus, gpu.host.gpus):
            if gpu in gpus:
                gpus.remove(gpu)

    def is_full(self, gpu: Gpu) -> bool:
        return len(gpu.attempts) >= self._tuners[gpu.model].plan.number

    def has_room(self, gpu: Gpu, slot: int, task: int, parameters: Parameters) -> bool:
        """Tell whether memory allows the task on that slot, and no task that runs again would be crowded."""
        others = gpu.occupants - (slot in gpu.idle_workers)
        if self._reruns:
            others_on_host = sum(each.occupants for each in gpu.host.gpus) - (slot in gpu.idle_workers)
            if others >= self._reruns.bounds([task, *_tasks_on([gpu])]).on_gpu:
                return False
            if others_on_host >= self._reruns.bounds([task, *_tasks_on(gpu.host.gpus)]).on_host:
                return False
        return not others or all(memory.room(parameters, [slot]) for memory in (gpu.memory, gpu.host.memory))

    def likely_number(self, gpu: Gpu, task: int) -> int:
        """Return among how many tasks one that starts now should expect to share its GPU's cores."""
        plan = self._tuners[gpu.model].plan
        number = plan.best if plan.limit else max(plan.number, min(_LIKELY_NUMBER, len(gpu.slots)))
        return int(min(number, self._reruns.bounds([task]).on_gpu))

    def started(self, gpu: Gpu, slot: int, task: int, parameters: Parameters, starts_worker: bool, now: float) -> None:
        gpu.start(slot, task, parameters, starts_worker, now)
        for memory in (gpu.memory, gpu.host.memory):
            memory.start(slot, task, parameters)

    def progressed(self, gpu: Gpu, slot: int, steps: Steps, now: float) -> None:
        self._tuners[gpu.model].add_steps(gpu.sample_steps(slot, steps, now))

    def read(self, node: int, gpus: Mapping[int, Gpu], reading: Optional[NodeReading], now: float) -> None:
        """Take in a reading of a node, or with None forget the last. Its GPUs are given by their devices' numbers."""
        host = self._hosts.setdefault(node, Host(self._host_peaks))
        if reading is None:
            host.forget_readings()
            return
        host.cores = reading.cores
        if reading.memory:
            host.memory.read(reading.memory)
        if reading.cpu_seconds is not None:
            host.read_cpus(reading.cpu_seconds, now)
        for device, memory, busy_percent in reading.devices:
            if device in gpus and memory:
                gpus[device].memory.read(memory)
                gpus[device].memory_read_at = now
            if device in gpus and busy_percent is not None:
                gpus[device].busy_percents.append((now, busy_percent))

    def excuse(self, gpu: Gpu, slot: int, limit: Limit, now: float) -> int:
        """Return how many neighbours a task had that has hit a limit. If any, give it fewer, and lower the number."""
        attempt = gpu.attempts[slot]
        most = attempt.most_on_host if limit is Limit.HOST_MEMORY else attempt.most_on_gpu
        if most == 1:
            return 0
        tuner, seconds = self._tuners[gpu.model], now - attempt.began.time
        survivors = [each.parameters for each in gpu.attempts.values() if now - each.began.time > 2 * seconds]
        if gpu in tuner.gpus and not self._reruns.is_hungry(attempt.task, attempt.parameters, survivors):
            tuner.crowded(gpu.occupants, limit, seconds / gpu.occupants, now)
        bounds = self._reruns.bounds([attempt.task])
        if limit is Limit.HOST_MEMORY:
            bounds = bounds._replace(on_host=most // 2)
        else:  # Each further try of a task that hangs would take its whole time again.
            bounds = bounds._replace(on_gpu=1 if limit is Limit.TASK_TIME else most // 2)
        self._reruns.add(attempt.task, attempt.parameters, bounds)
        return most - 1

    def ended(self, gpu: Gpu, slot: int, outcome: str, runs_again: bool, now: float) -> None:
        attempt = gpu.attempts[slot]
        if outcome in ("succeeded", "pruned") and not runs_again:
            self._tuners[gpu.model].add_task(gpu, attempt, outcome == "succeeded", now)
        if not runs_again:
            self._reruns.ended_for_good(attempt.task, attempt.parameters, outcome == "succeeded")
        gpu.end(slot, now)
        for memory in (gpu.memory, gpu.host.memory):
            memory.end(slot, is_complete=outcome == "succeeded" and not runs_again)

    def worker_is_gone(self, gpu: Gpu, slot: int) -> None:
        gpu.idle_workers.discard(slot)
        for memory in (gpu.memory, gpu.host.memory):
            memory.forget_worker(slot)

    def update(self, waiting: int, next_task: Parameters, now: float) -> List[Packing]:
        """Let each plan move on, given how many tasks wait. Return the states that differ from the last ones."""
        tuners = [tuner for tuner in self._tuners.values() if tuner.gpus]
        gpus = [gpu for tuner in tuners for gpu in tuner.gpus]
        # Tasks that run again with few neighbours cannot fill a GPU.
        waiting = max(waiting - self._reruns.count_without(_tasks_on(gpus)), 0)
        self._host_peaks.update(peak for host in self._hosts.values() for peak in host.memory.running)
        changed = []
        for tuner in tuners:
            comparison = tuner.update(math.ceil(waiting / len(gpus)), next_task, now)
            state = tuner.plan.number, tuner.plan.best, tuner.plan.limit, tuner.plan.fitting
            if self._reported.get(tuner.model) != state:
                self._reported[tuner.model] = state
                changed.append(self._describe(tuner, comparison))
        return changed

    def _describe(self, tuner: Tuner, comparison: Optional[Comparison]) -> Packing:
        plan = tuner.plan
        return Packing(
            gpu=tuner.model,
            number=plan.number,
            best=plan.best,
            gain=plan.gain and round(plan.gain, 2),
            limit=plan.limit,
            gain_error=round(plan.gain_error, 2),
            fitting=plan.fitting,
            gpu_megabytes=round(tuner.peaks.usual),
            host_megabytes=round(self._host_peaks.usual),
            ratio=comparison and round(comparison.ratio, 3),
        )


def _tasks_on(gpus: List[Gpu]) -> Set[int]:
    return {attempt.task for gpu in gpus for attempt in gpu.attempts.values()}
