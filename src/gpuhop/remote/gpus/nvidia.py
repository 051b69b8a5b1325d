"""These functions run `nvidia-smi` and parse its output."""

import os
import re
from typing import Dict, List, NamedTuple, Optional, Tuple

from ..system.causes import Cause
from ..system.commands import Completed, run_command, which
from ..system.errors import JobError

_TIMEOUT_SECONDS = 60.0
POLL_TIMEOUT_SECONDS = 10.0
_CSV = "--format=csv,noheader,nounits"
LOADS = ["nvidia-smi", "--query-gpu=uuid,utilization.gpu,memory.used,memory.total", _CSV]
COMPUTATIONS = ["nvidia-smi", "--query-compute-apps=gpu_uuid,pid,process_name", _CSV]

# Desktop programs that hold a compute context only to draw, and the MPS server, which idles.
_NOT_COMPUTING = re.compile(
    r"(x|xorg|xwayland|gnome-.*|mutter.*|kwin.*|plasmashell|cinnamon|sway|hyprland|nautilus|xdg-desktop-portal.*"
    r"|snapd-desktop-integration|firefox.*|chrome|chromium.*|brave|code|slack|sunshine|nxnode.*|dcvagent"
    r"|nvidia-cuda-mps-server)$",
    re.IGNORECASE,
)


class Card(NamedTuple):
    """A card is one physical GPU."""

    number: str
    uuid: str
    bus: str
    mode: str  # Lower case: default, exclusive_process, prohibited; empty if unknown.
    name: str


class Computation(NamedTuple):
    """This is a process that computes on the card with that UUID."""

    uuid: str
    pid: Optional[int]
    program: str


class Load(NamedTuple):
    """This is how busy a card is, and how much of its memory is in use."""

    percent: Optional[int]
    megabytes: Optional[int]


class GpuUse(NamedTuple):
    """This is how busy a GPU is, and its megabytes. None stands for what the driver does not report."""

    percent: Optional[int]
    used: Optional[int]
    total: Optional[int]
    by_process: Dict[int, int]


def cards() -> List[Card]:
    """Return the NVIDIA cards, or none on a machine that has none. A broken driver is an error."""
    if not which("nvidia-smi"):
        return []
    completed = _smi("--query-gpu=index,uuid,pci.bus_id,compute_mode,name", _CSV)
    if "No devices were found" in completed.output:
        return []
    found = parse_cards(completed.out)
    if completed.code or (not found and completed.out.strip()):
        raise JobError(
            f"the NVIDIA driver on {os.uname().nodename} is not working. nvidia-smi says:\n{completed.output}\n"
            "Repair the driver (after an upgrade, a reboot does), or run without GPUs: -g 0",
            Cause.DRIVER_MISMATCH if "mismatch" in completed.output else Cause.NO_GPU,
        )
    return found


def parse_cards(text: str) -> List[Card]:
    rows = [_cells(line, 5) for line in text.splitlines()]
    return [Card(r[0], r[1], r[2], r[3].lower(), r[4]) for r in rows if len(r) == 5 and r[0].isdigit()]


def mig_slices() -> Dict[str, Dict[str, str]]:
    """Return the UUID and profile of each MIG slice, by the number of the card that is split."""
    slices: Dict[str, Dict[str, str]] = {}
    card = ""
    for line in _smi("-L").out.splitlines():
        heading = re.match(r"GPU (\d+):", line)
        part = re.match(r"\s+MIG (\S+)\s+Device\s+\d+: \(UUID: (MIG-\S+)\)", line)
        if heading:
            card = heading.group(1)
        elif part:
            slices.setdefault(card, {})[part.group(2)] = part.group(1)
    return slices


def computations() -> List[Computation]:
    """Return the processes that compute on each card, or none where the driver does not report them."""
    return parse_computations(_smi(*COMPUTATIONS[1:], timeout=POLL_TIMEOUT_SECONDS).out)


def parse_computations(text: str) -> List[Computation]:
    found = []
    for row in (_cells(line, 3) for line in text.splitlines()):
        if len(row) == 3 and row[0].startswith("GPU-"):
            program = os.path.basename(row[2].split(" -")[0])
            if not _NOT_COMPUTING.match(program):
                found.append(Computation(row[0], int(row[1]) if row[1].isdigit() else None, program))
    return found


def loads() -> Dict[str, Load]:
    """Return each card's load, by its UUID."""
    readings = parse_readings(_smi(*LOADS[1:], timeout=POLL_TIMEOUT_SECONDS).out)
    return {uuid: Load(*reading[:2]) for uuid, reading in readings.items()}


def uses() -> Dict[str, GpuUse]:
    """Return each card's use, by its UUID."""
    readings = parse_readings(_smi(*LOADS[1:], timeout=POLL_TIMEOUT_SECONDS).out)
    found = {uuid: GpuUse(percent, used, total, {}) for uuid, (percent, used, total) in readings.items()}
    listed = _smi("--query-compute-apps=gpu_uuid,pid,used_memory", _CSV, timeout=POLL_TIMEOUT_SECONDS).out
    for row in (_cells(line, 3) for line in listed.splitlines()):
        if len(row) == 3 and row[0] in found and row[1].isdigit() and row[2].isdigit():
            found[row[0]].by_process[int(row[1])] = int(row[2])
    return found


def parse_readings(text: str) -> Dict[str, Tuple[Optional[int], ...]]:
    """Return, by each card's UUID, the percent of the time that it computed, and its used and total megabytes."""
    rows = (_cells(line, 4) for line in text.splitlines())
    return {r[0]: tuple(int(cell) if cell.isdigit() else None for cell in r[1:]) for r in rows if len(r) == 4}


def core_lists() -> Dict[str, str]:
    """Return the cores nearest each card, by its number, as a list such as `0-71`."""
    return parse_topology(_smi("topo", "-m").out)


def parse_topology(text: str) -> Dict[str, str]:
    # A row is the card, its links (X, NV6, SYS...), then CPU Affinity, which may be N/A.
    row = re.compile(r"GPU(\d+)(?:\s+[A-Z][A-Z0-9]*)+\s+(\d[\d,-]*)(?:\s|$)")
    matches = (row.match(line) for line in re.sub(r"\x1b\[[\d;]*m", "", text).splitlines())
    return {match.group(1): match.group(2) for match in matches if match}


def _cells(line: str, most: int) -> List[str]:
    """Split a CSV line into at most that many cells. A bracketed value, such as [N/A], is unknown and becomes ""."""
    return ["" if cell.strip().startswith("[") else cell.strip() for cell in line.split(",", most - 1)]


def _smi(*arguments: str, timeout: float = _TIMEOUT_SECONDS) -> Completed:
    # An image may lack it, when the GPUs were found outside.
    return run_command(["nvidia-smi", *arguments], timeout) if which("nvidia-smi") else Completed(1, "", "")
