"""This module samples the use of a node's GPUs."""

import time
from typing import Callable, Dict, List, Optional, Tuple

from ...gpus import nvidia
from ...gpus.pool import Gpu
from ...jobdir.spec import Settings
from ...system.background import BackgroundCommand
from ...system.loop import Loop
from .. import messages

_SMALLEST_CONTEXT_MB = 100
_QUICKEST_SECONDS, _SLOWEST_SECONDS = 1.0, 10.0
_PAUSES_PER_AGE = 30


def interval(settings: Settings) -> Optional[float]:
    """Return how often the monitors need a sample, in seconds, or None if the job has no such monitor."""
    smoke = settings.smoke if settings.stage == "smoke" else None
    spans = [span for span in (settings.idle_stop, smoke) if span]
    return min(max(min(spans) / 60, 0.25), _SLOWEST_SECONDS) if spans else None


class Sampler:
    """A sampler polls nvidia-smi, less often as the job ages, and sends each result to the coordinator.

    The loop never waits for nvidia-smi, and a job that ends within a second never starts it.
    """

    def __init__(
        self, loop: Loop, settings: Settings, gpus: Callable[[], List[Tuple[Gpu, int]]], send: Callable[[object], None]
    ) -> None:
        """Prepare to sample. `gpus` returns each of the job's GPUs, with the number of tasks on it."""
        self._loop = loop
        self._gpus = gpus
        self._send = send
        self._monitor_interval = interval(settings)
        self._is_smoke = settings.stage == "smoke"
        self._smi = BackgroundCommand(loop, nvidia.POLL_TIMEOUT_SECONDS)
        self._least_memory: Dict[str, int] = {}
        self._began = self._sampled_at = 0.0
        self._after_first: Optional[Callable[[], None]] = None

    def start(self, then: Callable[[], None]) -> None:
        """Begin sampling, and call `then` when the job may go on."""
        self._began = self._sampled_at = time.monotonic()
        if self._is_smoke:  # Its command must not begin until we know how much memory was in use without it.
            self._after_first = then
            self._sample()
            return
        if self._monitor_interval or any(gpu.key.startswith("GPU-") for gpu, _ in self._gpus()):
            self._schedule_next()
        then()

    def stop(self) -> None:
        self._loop.cancel(self._sample)
        self._smi.cancel()

    def _schedule_next(self) -> None:
        """Schedule the next sample."""
        pause = min(max((time.monotonic() - self._began) / _PAUSES_PER_AGE, _QUICKEST_SECONDS), _SLOWEST_SECONDS)
        self._loop.after(min(pause, self._monitor_interval or pause), self._sample)

    def _sample(self) -> None:
        if self._gpus():
            self._smi.start(nvidia.LOADS, self._on_loads)
        else:
            self._report("", "")

    def _on_loads(self, loads: str) -> None:
        if self._is_smoke and loads:
            self._smi.start(nvidia.COMPUTATIONS, lambda computations: self._report(loads, computations))
        else:
            self._report(loads, "")

    def _report(self, loads: str, computations: str) -> None:
        """Send a sample, made from the output of two nvidia-smi queries."""
        gpus, readings = self._gpus(), nvidia.parse_readings(loads)
        computing = {work.uuid for work in nvidia.parse_computations(computations)}
        held, cards, percents = False, [], []
        for gpu, tasks in gpus:
            percent, megabytes, capacity = readings.get(gpu.key, (None, None, None))
            held = held or gpu.key in computing
            if megabytes is not None:  # In a container, nvidia-smi often lists no processes.
                self._least_memory[gpu.key] = min(self._least_memory.get(gpu.key, megabytes), megabytes)
                held = held or megabytes - self._least_memory[gpu.key] > _SMALLEST_CONTEXT_MB
            if percent is not None:
                percents.append(percent)
            cards.append(messages.GpuSample(gpu.label, percent, megabytes, capacity, tasks))
        busy: Optional[bool] = any(percents)
        if not busy and len(percents) < len(gpus):
            busy = None
        former, self._sampled_at = self._sampled_at, time.monotonic()
        seconds = self._sampled_at - former
        self._schedule_next()  # First, since the sample may stop the job, and us with it.
        self._send(messages.UsageSample(cards, busy, held, seconds))
        then, self._after_first = self._after_first, None
        if then:
            then()
