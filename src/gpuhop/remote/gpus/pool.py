"""This module finds the GPUs that a job may use on this node, and sets the variables that hand some to a task."""

import os
import re
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence

from ..system.commands import which
from ..system.errors import GpuhopError
from ..system.files import list_folder, read_bytes
from . import gpu_names, nvidia

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
ORDINAL = "GPU_DEVICE_ORDINAL"
KFD_NODES = "/sys/class/kfd/kfd/topology/nodes"


class Gpu(NamedTuple):
    """This is a card, or a MIG slice of one."""

    id: str  # As a task is given it.
    key: str  # The same for every spelling of one device, where that can be known.
    name: str = ""
    card: Optional[nvidia.Card] = None

    @property
    def label(self) -> str:
        return self.id if len(self.id) <= 12 else self.id[:12]

    @property
    def is_whole_card(self) -> bool:
        return self.card is not None and self.key == self.card.uuid


class Pool(NamedTuple):
    """A pool is the GPUs that a job may choose from.

    `variable` selects among them, and `inherited` says that the environment listed them already.
    """

    gpus: List[Gpu]
    variable: str = CUDA
    inherited: bool = False

    def variables(self, chosen: Sequence[Gpu], environ: Mapping[str, str]) -> Dict[str, str]:
        """Return the variables that make only the chosen GPUs visible."""
        ids = ",".join(gpu.id for gpu in chosen)
        # AMD's filters stack: the others count within what ROCR lets through.
        inner = ",".join(map(str, range(len(chosen)))) if self.variable == ROCR else ids
        variables = {CUDA: inner, self.variable: ids}
        if self.variable != CUDA or not chosen:
            variables.update({n: inner for n in (HIP, ORDINAL) if n in environ and n != self.variable})
        elif not self.inherited:
            variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # The order in which nvidia-smi numbers them.
        return variables


def discover(environ: Mapping[str, str]) -> Pool:
    """Return the GPUs that the environment makes visible, or else all that the machine has."""
    cards = nvidia.cards()
    if not cards:
        amd = _amd_pool(environ)
        if amd:
            return amd
    if CUDA in environ:
        return Pool([_identify(entry, cards) for entry in visible_entries(environ[CUDA])], CUDA, True)
    slices = nvidia.mig_slices() if cards else {}
    gpus = []
    for card in cards:
        if card.number in slices:
            gpus += [Gpu(uuid, uuid, f"{card.name} {size}", card) for uuid, size in slices[card.number].items()]
        else:
            gpus.append(Gpu(card.number, card.uuid or card.number, card.name, card))
    return Pool(gpus)


def visible_entries(value: str) -> List[str]:
    """Parse a list of devices as CUDA does: it ends at the first entry that is no device, such as -1 or NoDevFiles."""
    entries: List[str] = []
    for entry in (part.strip() for part in value.split(",")):
        if not re.match(r"(\d+|(GPU|MIG)-\S+)$", entry):
            break
        if entry not in entries:
            entries.append(entry)
    return entries


def of_type(gpus: List[Gpu], wanted: str) -> List[Gpu]:
    """Return the GPUs of the wanted type. Raise if it fits no name here, or several."""
    matching = gpu_names.matching(wanted, (gpu.name for gpu in gpus))
    if len(matching) == 1:
        return [gpu for gpu in gpus if gpu.name == matching[0]]
    names = ", ".join(matching or sorted({gpu.name or "a GPU of unknown type" for gpu in gpus}))
    if matching:
        raise GpuhopError(f"the GPU type '{wanted}' is ambiguous here: it fits {names}. Give more of the name")
    raise GpuhopError(f"no GPU here is of type '{wanted}'. This machine has: {names}. For any type: -g N")


def _identify(entry: str, cards: List[nvidia.Card]) -> Gpu:
    """Return the GPU that an entry of CUDA_VISIBLE_DEVICES names, with its card if that can be found."""
    for card in cards:
        if entry == card.number or (entry.startswith("GPU-") and card.uuid.startswith(entry)):
            return Gpu(entry, card.uuid or entry, card.name, card)
    return Gpu(entry, entry)


def _amd_pool(environ: Mapping[str, str]) -> Optional[Pool]:
    """Return the pool of AMD GPUs, or None if nothing suggests that the machine has any."""
    inner_name = next((name for name in (HIP, CUDA, ORDINAL) if name in environ), None)
    if ROCR in environ:
        ids = visible_entries(environ[ROCR])
        inner = visible_entries(environ[inner_name]) if inner_name else ids
        if inner != ids:
            ids = [ids[int(entry)] for entry in inner if entry.isdigit() and int(entry) < len(ids)]
        elif inner_name == CUDA and not os.path.isdir(KFD_NODES):
            return None  # Slurm copies the list into ROCR on NVIDIA nodes too.
        return Pool([Gpu(entry, entry) for entry in ids], ROCR, True)
    if inner_name in (HIP, ORDINAL):
        return Pool([Gpu(entry, entry) for entry in visible_entries(environ[inner_name])], inner_name, True)
    if inner_name is None and (which("rocminfo") or os.path.isdir("/opt/rocm")):
        return Pool([Gpu(str(number), str(number)) for number in range(len(amd_addresses()))], ROCR)
    return None


def amd_addresses() -> List[str]:
    """Return the PCI address of each AMD GPU that this process may use, in the order in which ROCm numbers them."""
    addresses = []
    for node in sorted(filter(str.isdigit, list_folder(KFD_NODES)), key=int):
        try:
            text = read_bytes(f"{KFD_NODES}/{node}/properties").decode()
        except OSError:  # Hidden from this cgroup.
            continue
        properties = {name: int(value) for name, value in re.findall(r"^(\w+) (\d+)$", text, re.M)}
        if properties.get("simd_count"):
            bus, slot = divmod(properties.get("location_id", 0), 256)
            addresses.append(f"{properties.get('domain', 0):04x}:{bus:02x}:{slot >> 3:02x}.{slot & 7}")
    return addresses
