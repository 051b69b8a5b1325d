"""These classes hold the slots that an agent has opened, with their GPUs, cores, MPS daemons and ports."""

import os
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
        self._tasks = tasks
        self._most_devices = min(layout.most_devices, tasks)
        self._locks = GpuLocks(owner.partition("-")[0], os.environ, allocation_id) if layout.gpus_per_device else None
        binds = self._locks and settings.bind and hasattr(os, "sched_setaffinity")
        self._cores = cores.by_gpu(layout.pool.gpus, cores.allowed()) if binds else {}
        open_files.raise_limit(settings, layout, tasks)
        self._opened = 0
        self.open: Dict[int, Device] = {}
        self.slots: List[Slot] = []
        self.obstacles: List[str] = []
        self.remarks: List[str] = []

    @property
    def can_grow(self) -> bool:
        """Tell whether the job could use more devices than it has opened."""
        return self._opened < self._most_devices

    @property
    def gpus(self) -> List[Gpu]:
        return [gpu for device in self.open.values() for gpu in device.gpus]

    def acquire(self) -> List[Slot]:
        """Open the devices that are free now, and return their slots.

        The first call that opens anything opens all that the job needs.
        """
        size = self._layout.gpus_per_device
        if self._locks is None:
            return self._open_slots([self._open_device([]) for _ in range(self._most_devices)])
        candidates = self._layout.candidates
        least = size * (1 if self._opened else min(self._layout.least_devices, self._most_devices))
        most = size * (self._most_devices - self._opened)
        share, are_own = self._settings.share, self._settings.is_scheduled
        gpus, self.obstacles, self.remarks = self._locks.take(candidates, least, most, size, share, are_own)
        if gpus or self._opened:
            self._locks.dequeue()
        else:
            self._locks.enqueue(candidates, least)
        return self._open_slots([self._open_device(gpus[i : i + size]) for i in range(0, len(gpus), size)])

    def variables_for_all(self) -> Dict[str, str]:
        """Return the variables that make all of the open GPUs visible."""
        return self._layout.pool.variables(self.gpus, os.environ)

    def release(self, number: int) -> None:
        device = self.open.pop(number)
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

    def _open_device(self, gpus: List[Gpu]) -> Device:
        variables = self._layout.pool.variables(gpus, os.environ)
        device = Device(self._opened, gpus, variables, self._locks.descriptors(gpus) if self._locks else [])
        self.open[device.number] = device
        self._opened += 1
        if self._settings.mps:
            device.mps = Daemon.start(self._owner, [gpu.key for gpu in gpus])
            device.mps_check = MpsCheck(self._loop, device.mps, device.label, self._notify)
            device.variables.update(device.mps.variables)
            device.keep_fds += device.mps.lifeline
        return device

    def _open_slots(self, devices: List[Device]) -> List[Slot]:
        """Add the slots of these devices, and return them. Their numbers go round the devices in turn."""
        first = len(self.slots)
        tasks_per_device = self._layout.tasks_per_device
        for position in range(min(tasks_per_device, self._tasks)):
            for device in devices:
                if len(self.slots) < self._layout.slots:
                    near = list(dict.fromkeys(c for gpu in device.gpus for c in self._cores.get(gpu.key, ())))
                    cpus = cores.share(near, position, tasks_per_device) if near else []
                    self.slots.append(
                        Slot(len(self.slots), device, cpus, Port(), bool(device.gpus) and tasks_per_device > 1)
                    )
        return self.slots[first:]
