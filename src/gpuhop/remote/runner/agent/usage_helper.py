"""This helper process reads what a node's tasks use, for `--per-gpu auto`, and answers each `Request` with it.

It is apart from the agent because a driver can hang, and because reading the memory of a large process takes long.
"""

import contextlib
import os
import re
import stat
import sys
from typing import TYPE_CHECKING, Dict, Iterable, List, NamedTuple, Optional, Set, Tuple

from ...gpus import cores, nvidia
from ...gpus.nvidia import GpuUse
from ...packing.readings import DeviceReading, MemoryReading, NodeReading, SlotUse
from ...system import cgroups, processes, wire
from ...system.errors import GpuhopError
from ...system.files import read_bytes

if TYPE_CHECKING:
    from ...gpus.nvml import Nvml

_MEGABYTE = 1 << 20
_MOST_MATCHES = 5


class Occupant(NamedTuple):
    """This is the task or the worker on a slot."""

    slot: int
    device: int
    task: Optional[int]  # None for a worker.
    leader: int  # Of its process group.


class Request(NamedTuple):
    """This asks for one reading."""

    devices: List[Tuple[int, List[str]]]  # The number of each, and the keys of its GPUs.
    occupants: List[Occupant]
    memory_limit: Optional[int]  # That of --mem, in bytes.


class Answer(NamedTuple):
    """This is one reading, and the files to which tasks have redirected their errors."""

    reading: NodeReading
    error_files: List[Tuple[Occupant, str]]


_Members = List[Tuple[Occupant, Set[int]]]


def main() -> None:
    """Answer requests until the agent hangs up."""
    gpus = _Gpus()
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin.buffer:
            answer = _answer(wire.from_line(line.partition(wire.MARK)[2]), gpus)
            sys.stdout.buffer.write(wire.to_line(answer))
            sys.stdout.buffer.flush()


class _Gpus:
    """This reads GPUs through NVML, or else through `nvidia-smi`."""

    def __init__(self) -> None:
        self._nvml: Optional[Nvml] = None
        with contextlib.suppress(ImportError, OSError):  # Some Pythons are built without ctypes.
            from ...gpus import nvml

            self._nvml = nvml.Nvml()
        # In a container the driver may give the host's process ids, or none. This counts the readings of late in which
        # they were the tasks', less those in which they were not: either can happen once by chance.
        self._matches = 0
        self._foreign: Dict[int, Set[int]] = {}  # By device: the processes that were there when no task was.

    def read(self, keys: List[str]) -> Dict[str, GpuUse]:
        found = {key: self._nvml.read(key) for key in keys} if self._nvml else {}
        known = {key: use for key, use in found.items() if use}
        if any(key.startswith("GPU-") and key not in known for key in keys):
            with contextlib.suppress(GpuhopError):
                return {**nvidia.uses(), **known}
        return known

    def of_device(self, device: int, uses: List[GpuUse], members: _Members) -> DeviceReading:
        percent = max((use.percent for use in uses if use.percent is not None), default=None)
        sized = [(use.used / use.total, use.total, use.used, use) for use in uses if use.total and use.used is not None]
        if not sized:
            return DeviceReading(device, None, percent)
        _, total, used, fullest = max(sized, key=lambda each: each[0])
        by_slot = [
            SlotUse(occupant.slot, occupant.task, sum(fullest.by_process.get(pid, 0) for pid in pids))
            for occupant, pids in members
            if occupant.device == device
        ]
        if not by_slot:
            self._foreign[device] = set(fullest.by_process)
        listed = sum(size for pid, size in fullest.by_process.items() if pid not in self._foreign.get(device, ()))
        if listed:
            is_match = sum(use.megabytes for use in by_slot) > listed / 2
            self._matches = min(self._matches + 1, _MOST_MATCHES) if is_match else max(self._matches - 1, 0)
        return DeviceReading(device, MemoryReading(total, used, by_slot if self._matches else None), percent)


def _answer(request: Request, gpus: _Gpus) -> Answer:
    uses = gpus.read([key for _, keys in request.devices for key in keys])
    table = processes.all_processes()
    members = [(occupant, _members(occupant.leader, table)) for occupant in request.occupants]
    devices = [
        gpus.of_device(device, [uses[key] for key in keys if key in uses], members) for device, keys in request.devices
    ]
    reading = NodeReading(devices, _host_memory(members, request.memory_limit), _cores(), _cpu_seconds(members))
    return Answer(reading, [(occupant, path) for occupant, pids in members for path in _error_files(pids)])


def _members(leader: int, table: Dict[int, processes.Process]) -> Set[int]:
    """Return a process group, with the descendants that have left it, as torchrun's do."""
    found: Set[int] = set()
    new = {process.pid for process in table.values() if process.group == leader}
    while new:
        found |= new
        new = {process.pid for process in table.values() if process.parent in new} - found
    return found


def _host_memory(members: _Members, asked: Optional[int]) -> Optional[MemoryReading]:
    """Return the host's memory as the job has it: the lowest of the limits, and the least that is free under any."""
    machine = _sizes("/proc/meminfo")
    if "MemAvailable" not in machine:
        return None
    by_slot = [SlotUse(each.slot, each.task, sum(map(_held_bytes, pids)) / _MEGABYTE) for each, pids in members]
    limits = [(machine["MemTotal"], machine["MemTotal"] - machine["MemAvailable"]), *cgroups.memory_limits()]
    if asked:  # Not every site enforces it.
        limits.append((asked, int(sum(use.megabytes for use in by_slot) * _MEGABYTE)))
    total, free = min(limit for limit, _ in limits), min(limit - used for limit, used in limits)
    return MemoryReading(total / _MEGABYTE, (total - free) / _MEGABYTE, by_slot)


def _held_bytes(pid: int) -> int:
    """Return a process's memory, with what it shares divided up, and without the files that the kernel can drop."""
    sizes = _sizes(f"/proc/{pid}/smaps_rollup")  # Linux has it since 4.14, and Pss_File since 5.3.
    if "Pss" in sizes:
        return sizes["Pss"] - sizes.get("Pss_File", 0)
    return _sizes(f"/proc/{pid}/status").get("VmRSS", 0)


def _sizes(path: str) -> Dict[str, int]:
    """Return, in bytes, the sizes that a file of /proc lists in kB."""
    try:
        rows = re.findall(rb"^(\w+):\s+(\d+) kB", read_bytes(path), re.MULTILINE)
    except OSError:
        return {}
    return {name.decode(): int(size) * 1024 for name, size in rows}


def _cores() -> float:
    return min([cores.allotted(os.environ), *cgroups.cpu_limits()])


def _cpu_seconds(members: _Members) -> Optional[float]:
    """Return the CPU time of the running tasks, and of all that the agent has seen end."""
    if not processes.HAS_PROC:
        return None
    running = sum(sum(processes.cpu_seconds(pid)) for _, pids in members for pid in pids)
    return running + processes.cpu_seconds(os.getppid()).of_children


def _error_files(pids: Iterable[int]) -> Set[str]:
    found = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.stat(f"/proc/{pid}/fd/2").st_mode):
                found.add(os.readlink(f"/proc/{pid}/fd/2"))
    return found
