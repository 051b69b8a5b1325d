"""These classes hold the slots that an agent has opened, with their GPUs, cores, MPS daemons and ports."""

import os
from collections import Counter
from typing import Callable, Dict, List, NamedTuple, Optional

from ...gpus import cores
from ...gpus.layout import Layout
from ...gpus.locks import GpuLocks
from ...gpus.mps import Daemon
from ...gpus.mps_check import MpsCheck
from ...gpus.pool import Gpu
from ...jobdir.spec import Settings
from ...system.loop import Loop
from ...system.ports import Port
from . import open_files


class Device:
    """A device is what the tasks of one or more slots share: GPUs, their locks and an MPS daemon."""

    def __init__(self, number: int, gpus: List[Gpu], variables: Dict[str, str], keep_fds: List[int]) -> None:
        self.number = number
        self.gpus = gpus
        self.variables = variables
        self.keep_fds = keep_fds
        self.label = "GPU " + ",".join(gpu.label for gpu in gpus) if gpus else f"slot {number}"
        self.mps: Optional[Daemon] = None
        self.mps_check: Optional[MpsCheck] = None


class Slot(NamedTuple):
    """A slot runs one task at a time, on a device, with its own cores and port."""

    number: int
    device: Device
    cpus: List[int]
    port: Port
    shares_gpus: bool


class Devices:
    """This acquires and releases the devices of one node."""

    def __init__(
        self,
        loop: Loop,
        owner: str,
        settings: Settings,
        layout: Layout,
        tasks: int,
        notify: Callable[[str], None],
        allocation_id: str,
    ) -> None:
        self._loop = loop
        self._owner = owner
        self._settings = settings
        self._layout = layout
        self._notify = notify
        self._tasks = 0
        self._locks = GpuLocks(owner.partition("-")[0], os.environ, allocation_id) if layout.gpus_per_device else None
        binds = self._locks and settings.bind and hasattr(os, "sched_setaffinity")
        self._cores = cores.by_gpu(layout.pool.gpus, cores.allowed()) if binds else {}
        self.expect(tasks)
        self._opened = 0
        self.open: Dict[int, Device] = {}
        self.slots: List[Slot] = []  # By number. That of a device which was released is used again.
        self._released_slots: List[Slot] = []
        self.obstacles: List[str] = []
        self.remarks: List[str] = []

    @property
    def can_grow(self) -> bool:
        """Tell whether the job could use more devices or slots than it has open."""
        most_slots = min(len(self.open) * self._slots_per_device, self._layout.slots)
        return len(self.open) < self._most_devices or len(self._open_slots()) < most_slots

    @property
    def _most_devices(self) -> int:
        return min(self._layout.most_devices, self._tasks)

    @property
    def _slots_per_device(self) -> int:
        return min(self._layout.tasks_per_device, self._tasks)

    def expect(self, tasks: int) -> None:
        """Let `acquire` open as many devices and slots as that many tasks can use."""
        open_files.raise_limit(self._settings, self._layout, tasks)
        self._tasks = tasks

    @property
    def gpus(self) -> List[Gpu]:
        return [gpu for device in self.open.values() for gpu in device.gpus]

    def acquire(self) -> List[Slot]:
        """Open the devices that are free now, and return the slots that are new.

        The first call that opens anything opens all that the job needs.
        """
        size, wanted = self._layout.gpus_per_device, self._most_devices - len(self.open)
        if self._locks is None or wanted <= 0:
            for _ in range(wanted):
                self._open_device([])
            return self._add_slots()
        candidates = self._layout.candidates
        least = size * (1 if self._opened else min(self._layout.least_devices, self._most_devices))
        most = size * wanted
        share, are_own = self._settings.share, self._settings.is_scheduled
        gpus, self.obstacles, self.remarks = self._locks.take(candidates, least, most, size, share, are_own)
        if gpus or self._opened:
            self._locks.dequeue()
        else:
            self._locks.enqueue(candidates, least)
        for first in range(0, len(gpus), size):
            self._open_device(gpus[first : first + size])
        return self._add_slots()

    def variables_for_all(self) -> Dict[str, str]:
        """Return the variables that make all of the open GPUs visible."""
        return self._layout.pool.variables(self.gpus, os.environ)

    def release(self, number: int) -> None:
        device = self.open.pop(number)
        self._released_slots += [slot for slot in self.slots if slot.device is device]
        if device.mps_check:
            device.mps_check.finish()
        if device.mps:
            device.mps.stop()
        if self._locks:
            self._locks.release(device.gpus)

    def release_all(self) -> None:
        for number in list(self.open):
            self.release(number)
        if self._locks:
            self._locks.dequeue()

    def _open_device(self, gpus: List[Gpu]) -> None:
        variables = self._layout.pool.variables(gpus, os.environ)
        device = Device(self._opened, gpus, variables, self._locks.descriptors(gpus) if self._locks else [])
        self.open[device.number] = device
        self._opened += 1
        if self._settings.mps:
            device.mps = Daemon.start(self._owner, [gpu.key for gpu in gpus])
            device.mps_check = MpsCheck(self._loop, device.mps, device.label, self._notify)
            device.variables.update(device.mps.variables)
            device.keep_fds += device.mps.lifeline

    def _open_slots(self) -> List[Slot]:
        return [slot for slot in self.slots if slot.device.number in self.open]

    def _add_slots(self) -> List[Slot]:
        """Add the slots that the open devices lack, and return them. Their numbers go round the devices in turn."""
        present = Counter(slot.device.number for slot in self._open_slots())
        room = self._layout.slots - sum(present.values())
        positions = range(self._slots_per_device)
        lacking = [(at, device) for at in positions for device in self.open.values() if at >= present[device.number]]
        return [self._add_slot(device, position) for position, device in lacking[:room]]

    def _add_slot(self, device: Device, position: int) -> Slot:
        tasks_per_device = self._layout.tasks_per_device
        near = list(dict.fromkeys(core for gpu in device.gpus for core in self._cores.get(gpu.key, ())))
        # Where the number of tasks changes, they all share the GPU's cores, and the kernel balances them.
        cpus = cores.share(near, position, tasks_per_device) if near and not self._layout.is_auto else near
        shares_gpus = bool(device.gpus) and tasks_per_device > 1
        if self._released_slots:
            slot = self._released_slots.pop(0)._replace(device=device, cpus=cpus, shares_gpus=shares_gpus)
            self.slots[slot.number] = slot
        else:
            slot = Slot(len(self.slots), device, cpus, Port(), shares_gpus)
            self.slots.append(slot)
        return slot
