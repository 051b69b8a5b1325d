"""These records say what a node's tasks use. None stands for what cannot be read there."""

from typing import List, NamedTuple, Optional


class SlotUse(NamedTuple):
    """This is the memory that the processes on one slot hold."""

    slot: int
    task: Optional[int]  # None for a worker, whose memory is that of whichever call it makes.
    megabytes: float


class MemoryReading(NamedTuple):
    """This is the state of one GPU's memory, or of the host's."""

    total: float
    used: float
    by_slot: Optional[List[SlotUse]]  # None where processes cannot be told apart.


class DeviceReading(NamedTuple):
    """This is the use of one device. Of several GPUs, it is that of the fullest and of the busiest."""

    device: int
    memory: Optional[MemoryReading]
    busy_percent: Optional[float]


class NodeReading(NamedTuple):
    """This is one reading of a node."""

    devices: List[DeviceReading]
    memory: Optional[MemoryReading]
    cores: float  # All that the job may use.
    cpu_seconds: Optional[float]  # What all its tasks have used so far.
