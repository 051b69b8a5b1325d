"""These records hold what a journal says of `--per-gpu auto`."""

from enum import Enum
from typing import NamedTuple, Optional

from ..system.files import Json

MOST_TASKS = 48  # On one GPU. MPS serves no more.


class Limit(Enum):
    """A limit is what keeps the number of tasks on a GPU from being higher."""

    PROGRESS = "progress"
    GPU_MEMORY = "gpu-memory"
    HOST_MEMORY = "host-memory"
    CPUS = "cpus"
    TASK_TIME = "task-time"
    UTILIZATION = "utilization"
    SLOTS = "slots"
    TASKS = "tasks"


class Packing(NamedTuple):
    """This is the state of the search for one model of GPU, as one "packing" event has it."""

    gpu: str
    number: int  # The most tasks that may run on each GPU now. While it is not `best`, it is on trial.
    best: int
    gain: Optional[float]  # Of `best` over one task at a time, if that has been measured.
    limit: Optional[Limit]
    fitting: Optional[int] = None  # How many run, if memory keeps that below `best`.
    gpu_megabytes: int = 0  # The usual peak of a task.
    host_megabytes: int = 0
    gain_error: float = 0.0  # The standard error of the gain's logarithm.
    ratio: Optional[float] = None  # If this ends a trial: the progress in it, over that at the former best number.

    def to_json(self) -> Json:
        return dict(self._asdict(), limit=self.limit and self.limit.value)


def parse_packing(event: Json) -> Packing:
    """Read a "packing" event. A damaged one raises KeyError, TypeError or ValueError."""
    return Packing(
        gpu=str(event["gpu"]),
        number=int(event["number"]),
        best=max(int(event["best"]), 1),
        gain=event["gain"] and float(event["gain"]),
        limit=event["limit"] and Limit(event["limit"]),
        fitting=event["fitting"] and int(event["fitting"]),
        gpu_megabytes=int(event["gpu_megabytes"]),
        host_megabytes=int(event["host_megabytes"]),
        gain_error=float(event["gain_error"]),
    )
