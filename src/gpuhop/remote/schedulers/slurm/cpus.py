"""This module works out how many CPUs Slurm will give a job."""

import math
from typing import Mapping, Optional

from ...batch_script.directives import Directives
from ...jobdir.spec import Settings
from ..base import Config
from ..site import CpuDefaults

# With one of these, the number depends on the node, or on how Slurm spreads the job.
_UNPREDICTABLE = {"exclusive", "ntasks-per-gpu", "ntasks-per-socket", "ntasks-per-core", "mincpus", "tres-per-task"}


def per_node(
    directives: Directives, settings: Settings, config: Config, defaults: Mapping[str, CpuDefaults]
) -> Optional[int]:
    """Return the number of CPUs on each node, or None for whole nodes or an unknown number."""

    def number(name: str) -> int:
        value = directives.get(name) or ""
        return int(value) if value.isdigit() else 0

    if config.get("gpu_request") == "none" or _UNPREDICTABLE & directives.keys():
        return None
    tasks = number("ntasks-per-node") or math.ceil(number("ntasks") / (settings.nodes or 1)) or 1
    asked = tasks * number("cpus-per-task") or (settings.gpus or 0) * number("cpus-per-gpu")
    partition = defaults.get(directives.get("partition") or "")
    if partition is None:
        return asked or None
    if partition.gives_whole_nodes:
        return None
    if partition.most_megabytes_per_cpu and any(name.startswith("mem") for name in directives):
        return None  # Slurm adds CPUs until they bring that much memory.
    return asked or max(tasks, (settings.gpus or 0) * partition.cpus_per_gpu)
