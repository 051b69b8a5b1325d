"""These functions write the directives for GPUs, memory and time, in the style that a target prefers."""

import math
from typing import Optional

from ...batch_script.directives import Directives
from ...jobdir.spec import Settings
from ...system.errors import GpuhopError


def gpus(count: Optional[int], settings: Settings, style: str) -> Directives:
    """Return the directive that asks for GPUs, in the style of the target's `gpu_request`."""
    if style == "none" and settings.gpu_type:
        raise GpuhopError("on this target the partition chooses the type of GPU. Use --partition, and -g with a number")
    if not count or style == "none":
        return {}
    typed = f"{settings.gpu_type}:{count}" if settings.gpu_type else str(count)
    if style == "gres":
        return {"gres": f"gpu:{typed}"}
    # --gpus counts for the whole job, and would not spread evenly.
    return {"gpus" if style == "gpus" and (settings.nodes or 1) == 1 else "gpus-per-node": typed}


def memory(size: int, cpus: int, gpus: Optional[int], style: str) -> Directives:
    """Return the directive that asks for `size` bytes on each node, in the style of the target's `mem_request`."""
    among = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}.get(style)
    if not among:
        why = "hands out whole nodes" if style == "none" else "asks for memory by the GPU, and the job has no -g"
        raise GpuhopError(f"--mem is not supported: this target {why}")
    megabytes = math.ceil(size / among / (1 << 20))
    return {style: f"{megabytes // 1024}G" if megabytes % 1024 == 0 else f"{megabytes}M"}


def time(seconds: float) -> Directives:
    minutes = math.ceil(seconds / 60)
    return {"time": f"{minutes // 60}:{minutes % 60:02d}:00"}
