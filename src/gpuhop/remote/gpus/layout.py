"""This module fits a request to a node: how many tasks run at once, and on how many GPUs."""

import os
from typing import List, Mapping, NamedTuple, Optional

from ..jobdir.packing import MOST_TASKS
from ..jobdir.spec import Settings
from ..system.causes import Cause
from ..system.commands import which
from ..system.errors import GpuhopError, JobError
from ..system.formatting import count
from . import cores, mps
from .pool import Gpu, Pool, discover, of_type


class Layout(NamedTuple):
    """A layout divides a node into devices and slots.

    A device is the GPUs of one task, or one slot where there are no GPUs.
    """

    pool: Pool
    candidates: List[Gpu]
    gpus_per_device: int
    tasks_per_device: int
    least_devices: int  # The job waits for this many.
    most_devices: int
    slots: int
    slot_is_core: bool = False
    is_auto: bool = False  # Whether the runner chooses how many of a device's slots to use.

    def describe(self) -> str:
        if not self.gpus_per_device:
            return f"{count(self.slots, 'task')} at a time, without GPUs"
        used = self.most_devices * self.gpus_per_device
        among = ", ".join(gpu.label for gpu in self.candidates)
        if used < len(self.candidates):
            among = f"of {among}"
        gpus = f"{count(used, 'GPU')} ({among})"
        if self.is_auto:
            return f"as many tasks at a time as turn out best, on {gpus}"
        return f"{count(self.slots, 'task')} at a time, on {gpus}"


def plan(settings: Settings, is_sweep: bool, environ: Mapping[str, str], given: Optional[Pool] = None) -> Layout:
    """Return the layout for the settings on this node, or refuse them. `given` is a pool that is known already."""
    without_gpus = settings.gpus == 0 or settings.slots is not None
    pool = Pool([]) if without_gpus else given or discover(environ)
    if pool.gpus:
        return _gpu_layout(settings, is_sweep, pool)
    for option, value in (
        ("-g", settings.gpus),
        ("--per-gpu", settings.per_gpu or settings.per_gpu_auto),
        ("--gpus-per-task", settings.gpus_per_task),
        ("--ranks-per-gpu", settings.ranks_per_gpu),
        ("--mps", settings.mps),
    ):
        if value:
            why = f"{pool.variable} names none" if pool.inherited else "nvidia-smi lists none, or is missing"
            instead = "--slots N runs N tasks at once on the CPUs" if is_sweep else "-g 0 runs on the CPUs"
            if settings.directives is not None:
                option, instead = "the script", "-g 0 runs it on the CPUs"
            raise JobError(f"{option} needs a GPU, and {os.uname().nodename} has none: {why}. {instead}", Cause.NO_GPU)
    asked = (settings.slots or settings.tasks_per_node) if is_sweep else 1
    slots = asked or cores.allotted(environ)
    return Layout(pool, [], 0, 1, 1, slots, slots, slot_is_core=not asked)


def of_allocation(settings: Settings, environ: Mapping[str, str], given: Optional[Pool] = None) -> Layout:
    """Return one slot with whatever GPUs a scheduler has given to a batch script on this node."""
    pool = Pool([]) if settings.gpus == 0 else given or discover(environ)
    return Layout(pool, pool.gpus, len(pool.gpus), 1, 1, 1, 1)


def _gpu_layout(settings: Settings, is_sweep: bool, pool: Pool) -> Layout:
    # Under Slurm the type is the site's own name, and Slurm has done the choosing.
    gpus = of_type(pool.gpus, settings.gpu_type) if settings.gpu_type and not settings.is_scheduled else pool.gpus
    gpus = [gpu for gpu in gpus if not (gpu.card and gpu.card.mode == "prohibited")]
    if not gpus:
        raise GpuhopError("every GPU here is in the compute mode Prohibited. Ask the administrator, or use -g 0")
    divides_gpus = is_sweep or bool(settings.ranks_per_gpu)
    per_device = (settings.gpus_per_task if divides_gpus else settings.gpus) or 1
    needed = max(settings.gpus or 0, per_device)
    if needed > len(gpus):
        source = pool.variable if pool.inherited else "this machine"
        labels = ", ".join(gpu.label for gpu in gpus)
        raise GpuhopError(f"{needed} GPUs were asked for, but {source} offers {len(gpus)} ({labels})")
    default_gpus = len(gpus) if divides_gpus else 1
    most = (settings.gpus or default_gpus) // per_device
    tasks_per_device = MOST_TASKS if settings.per_gpu_auto else settings.per_gpu or settings.ranks_per_gpu or 1
    slots = most * tasks_per_device
    if settings.tasks_per_node:
        slots = settings.tasks_per_node
        most = min(most, slots)
        tasks_per_device = -(-slots // most)
    _check_sharing(gpus, settings, tasks_per_device)
    if per_device > 1 and any(gpu.id.startswith("MIG-") for gpu in gpus):
        raise GpuhopError("a process can use only one MIG slice. Ask for one GPU for each task")
    least = most if settings.gpus or not is_sweep else 1
    return Layout(pool, gpus, per_device, tasks_per_device, least, most, slots, is_auto=settings.per_gpu_auto)


def _check_sharing(gpus: List[Gpu], settings: Settings, tasks_per_device: int) -> None:
    """Raise if MPS is asked for and cannot work, or if the GPUs cannot take that many tasks each."""
    if settings.mps:
        if not which(mps.CONTROL):
            raise GpuhopError(f"--mps needs {mps.CONTROL}, which is not on PATH. It comes with NVIDIA's driver")
        if not all(gpu.key.startswith(("GPU-", "MIG-")) for gpu in gpus):
            raise GpuhopError("--mps needs each GPU's UUID, and nvidia-smi does not give it")
        if tasks_per_device > MOST_TASKS:
            raise GpuhopError(f"MPS serves at most {MOST_TASKS} tasks on a GPU. Lower --per-gpu")
    elif tasks_per_device > 1:
        for gpu in gpus:
            if gpu.card and gpu.card.mode.startswith(("exclusive", "e. ")):
                raise GpuhopError(
                    f"GPU {gpu.label} is in exclusive mode, where a second task would fail. Add --mps to share it"
                )
