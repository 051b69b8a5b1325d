"""Look now and then at what a node's GPUs are doing."""

from typing import Callable, Dict, List, Optional

from ...formats.files import Json
from ...formats.request import Settings
from ..loop import Loop
from ..programs import NoAnswer
from . import nvidia
from .pool import Gpu

_SMALLEST_CONTEXT_MB = 100


def interval(settings: Settings) -> Optional[float]:
    """None where nothing needs to know."""
    spans = [span for span in (settings.idle_stop, settings.stage == "smoke" and settings.smoke) if span]
    return min(max(min(spans) / 60, 0.25), 10.0) if spans else None


class Sampler:
    def __init__(self, loop: Loop, seconds: float, gpus: Callable[[], List[Gpu]], send: Callable[[Json], None]) -> None:
        self._loop = loop
        self._seconds = seconds
        self._gpus = gpus
        self._send = send
        self._least_memory: Dict[str, int] = {}
        self._sample()

    def _sample(self) -> None:
        """`busy` is None where the driver will not tell. `held` is true of a GPU that a program has open."""
        keys = [gpu.key for gpu in self._gpus()]
        try:
            loads = {key: load for key, load in nvidia.loads().items() if key in keys} if keys else {}
            held = any(work.uuid in keys for work in nvidia.computations()) if keys else False
        except NoAnswer:
            loads, held = {}, False
        for key, load in loads.items():  # In a container, nvidia-smi often lists no processes.
            if load.megabytes is not None:
                self._least_memory[key] = min(self._least_memory.get(key, load.megabytes), load.megabytes)
                held = held or load.megabytes - self._least_memory[key] > _SMALLEST_CONTEXT_MB
        known = [load.percent for load in loads.values() if load.percent is not None]
        busy = any(known) or (None if len(known) < len(keys) else False)
        self._send({"is": "usage", "gpus": len(keys), "busy": busy, "held": held})
        self._loop.after(self._seconds, self._sample)
