"""A `Packer` says whether a task may start on a GPU, and learns from all that the tasks do."""

import math
from typing import Dict, List, Mapping, Optional, Set

from ..jobdir.packing import Limit, Packing
from ..metrics.steps import Steps
from .gpu import Attempt, Gpu, Host
from .peaks import Parameters, Peaks
from .readings import NodeReading
from .reruns import Reruns
from .throughput import Comparison
from .tuner import Tuner

_LIKELY_NUMBER = 8
_SAME_SIZE = 0.95
_RECOVERIES_BY_DESIGN = 2


class Packer:
    """The runner and the simulator both drive this. Every call is told the time."""

    def __init__(self, learned: Mapping[str, Packing]) -> None:
        """`learned` has, for each model of GPU, where an earlier start left off."""
        self._learned = learned
        self._tuners: Dict[str, Tuner] = {}
        self._hosts: Dict[int, Host] = {}
        self._host_peaks = Peaks(max((each.host_megabytes for each in learned.values()), default=0))
        self._reruns = Reruns()
        self._has_waiting_tasks = True
        # Lone tasks in a row that have run out of memory, and succeeded. A program may do so to find its batch size.
        self._recoveries_alone = 0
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

    def obstacle(self, gpu: Gpu, slot: int, task: int, parameters: Parameters) -> Optional[Limit]:
        """Return the memory that keeps a task off that slot, if one does. That of a rerun is kept free by numbers."""
        is_taken = slot in gpu.idle_workers
        others, others_on_host = gpu.occupants - is_taken, sum(each.occupants for each in gpu.host.gpus) - is_taken
        if (others and not gpu.memory.room(parameters, [slot])) or self._is_too_small(gpu, task):
            return Limit.GPU_MEMORY
        if self._reruns and others >= self._reruns.bounds([task, *_tasks_on([gpu])]).on_gpu:
            return Limit.GPU_MEMORY
        if others and not gpu.host.memory.room(parameters, [slot]):
            return Limit.HOST_MEMORY
        if self._reruns and others_on_host >= self._reruns.bounds([task, *_tasks_on(gpu.host.gpus)]).on_host:
            return Limit.HOST_MEMORY
        return None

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
        sample = gpu.sample_steps(slot, steps, now)
        if sample:
            self._tuners[gpu.model].evidence.add_steps(sample)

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
                gpus[device].memory.read(memory, gpus[device].idle_workers)
                gpus[device].memory_read_at = now
            if device in gpus and busy_percent is not None:
                gpus[device].busy_percents.append((now, busy_percent))

    def plan_rerun(self, gpu: Gpu, slot: int, limit: Optional[Limit], has_succeeded: bool, now: float) -> int:
        """If a task has hit a limit beside others, give it fewer, lower the number, and return how many it had."""
        attempt = gpu.attempts[slot]
        most = attempt.most_on_host if limit is Limit.HOST_MEMORY else attempt.most_on_gpu
        if has_succeeded and (limit is None or most == 1):
            self._recoveries_alone = self._recoveries_alone + 1 if limit else 0
        if limit is None or most == 1 or (has_succeeded and self._recoveries_alone >= _RECOVERIES_BY_DESIGN):
            return 0
        self._lower_number(gpu, attempt, limit, now)
        bounds = self._reruns.bounds([attempt.task])
        if limit is Limit.HOST_MEMORY:
            bounds = bounds._replace(on_host=most // 2)
        elif limit is Limit.GPU_MEMORY:
            bounds = bounds._replace(on_gpu=most // 2, gpu_megabytes=gpu.memory.total)
        else:  # Each further try of a task that hangs would take its whole time again.
            bounds = bounds._replace(on_gpu=1 if attempt.task in self._reruns else most // 2)
        self._reruns.add(attempt.task, attempt.parameters, bounds)
        return most - 1

    def ended(self, gpu: Gpu, slot: int, outcome: str, runs_again: bool, now: float) -> None:
        attempt = gpu.attempts[slot]
        if outcome in ("succeeded", "pruned") and not runs_again:
            sample = gpu.sample_task(attempt, now)
            self._tuners[gpu.model].evidence.add_task(attempt, sample, outcome == "succeeded", now)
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
        self._has_waiting_tasks = bool(waiting)
        self._host_peaks.update(peak for host in self._hosts.values() for peak in host.memory.running)
        changed = []
        for tuner in tuners:
            comparison = tuner.update(math.ceil(waiting / len(gpus)), next_task, now)
            state = tuner.plan.number, tuner.plan.best, tuner.plan.limit, tuner.plan.fitting
            if self._reported.get(tuner.model) != state:
                self._reported[tuner.model] = state
                changed.append(self._describe(tuner, comparison))
        return changed

    def _lower_number(self, gpu: Gpu, failed: Attempt, limit: Limit, now: float) -> None:
        """Lower the number for a task that has failed beside others, unless that would not help the rest."""
        tuner, seconds = self._tuners[gpu.model], now - failed.began.time
        survivors = [each.parameters for each in gpu.attempts.values() if now - each.began.time > 2 * seconds]
        if gpu in tuner.gpus and not self._reruns.is_hungry(failed.task, failed.parameters, survivors):
            # Those that are left say nothing if the GPU has been draining, or the task was slow all along.
            is_telling = limit is not Limit.TASK_TIME and self._has_waiting_tasks
            tasks = gpu.occupants if is_telling else failed.most_on_gpu
            tuner.crowded(tasks, limit, seconds / tasks, now)

    def _is_too_small(self, gpu: Gpu, task: int) -> bool:
        """Tell whether a task has run out of memory on a larger GPU, which is still there."""
        needed = _SAME_SIZE * self._reruns.bounds([task]).gpu_megabytes
        sizes = (each.memory.total for tuner in self._tuners.values() for each in tuner.gpus)
        return 0 < gpu.memory.total < needed and any(size >= needed for size in sizes)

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
