"""Each batch scheduler has two sides here: the login node's `Scheduler`, and the `Allocation` inside a job.

The scheduler NAME is the module or package `NAME` of this package, which defines `SCHEDULER`.
"""

import importlib
from typing import Iterable, Mapping, Optional

from .base import Allocation, Config, Scheduler


def load(name: str, config: Optional[Config] = None) -> Scheduler:
    """Return the scheduler of that name. With a target's settings, its commands go to that target's cluster."""
    scheduler: Scheduler = importlib.import_module(f".{name}", __name__).SCHEDULER
    return scheduler.for_target(config or {})


def find_allocation(names: Iterable[str], environ: Mapping[str, str]) -> Optional[Allocation]:
    """Return the allocation of one of those schedulers that a process with this environment is in."""
    for name in names:
        allocation = load(name).allocation(environ)
        if allocation:
            return allocation
    return None
