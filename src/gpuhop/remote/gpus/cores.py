"""These functions share out the cores nearest each GPU."""

import os
from typing import Dict, List, Mapping, Optional, Sequence, Set

from ..system.files import read_bytes
from . import nvidia
from .pool import Gpu, amd_addresses

SYS = "/sys"


def allowed() -> Set[int]:
    """Return the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def allotted(environ: Mapping[str, str]) -> int:
    """Return how many cores the job has on this node. Not every site confines a job to its own."""
    from_slurm = environ.get("SLURM_CPUS_ON_NODE", "")
    return int(from_slurm) if from_slurm.isdigit() else len(allowed())


def parse_list(text: str) -> Set[int]:
    """Parse a list of cores such as `0-3,8`."""
    cores: Set[int] = set()
    for part in filter(None, text.strip().split(",")):
        first, _, last = part.partition("-")
        cores.update(range(int(first), int(last or first) + 1))
    return cores


def by_gpu(gpus: Sequence[Gpu], mask: Set[int]) -> Dict[str, List[int]]:
    """Return each GPU's share of the cores near it, by key. GPUs that are near the same cores split them."""
    near = _near_cores(gpus)
    neighbours: Dict[Sequence[int], List[Gpu]] = {}
    for gpu in gpus:
        neighbours.setdefault(tuple(sorted(near[gpu.key] & mask or mask)), []).append(gpu)
    shares = {}
    for cores, group in neighbours.items():
        ordered = sorted(cores, key=_first_sibling)
        for position, gpu in enumerate(group):
            shares[gpu.key] = share(ordered, position, len(group))
    return shares


def share(cores: Sequence[int], position: int, among: int) -> List[int]:
    """Return one of `among` even parts of the cores. Where there are too few to go round, they are used in turn."""
    if len(cores) < among:
        return [cores[position % len(cores)]]
    return list(cores[position * len(cores) // among : (position + 1) * len(cores) // among])


def _near_cores(gpus: Sequence[Gpu]) -> Dict[str, Set[int]]:
    """Return the cores near each GPU, by key, from sysfs or else from nvidia-smi."""
    topology: Optional[Dict[str, str]] = None
    near, amd = {}, amd_addresses()
    for gpu in gpus:
        text = ""
        if gpu.card:
            text = _read(f"{SYS}/bus/pci/devices/{gpu.card.bus.lower()[-12:]}/local_cpulist")
            if not text:
                topology = nvidia.core_lists() if topology is None else topology
                text = topology.get(gpu.card.number, "")
        elif gpu.id.isdigit() and int(gpu.id) < len(amd):
            text = _read(f"{SYS}/bus/pci/devices/{amd[int(gpu.id)]}/local_cpulist")
        near[gpu.key] = parse_list(text)
    return near


def _first_sibling(core: int) -> int:
    """Return the lowest hardware thread of the same core. Sorting by this keeps a core's threads with one task."""
    return min(parse_list(_read(f"{SYS}/devices/system/cpu/cpu{core}/topology/thread_siblings_list")) or [core])


def _read(path: str) -> str:
    try:
        return read_bytes(path).decode().strip()
    except OSError:
        return ""
