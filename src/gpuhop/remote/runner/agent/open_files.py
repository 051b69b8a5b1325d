"""These functions fit the limit on open files to the number of tasks that run at once."""

import contextlib
import os
import resource
from typing import Tuple

from ...gpus.layout import Layout
from ...jobdir.spec import Settings
from ...system.errors import GpuhopError

_FOR_THE_RUNNER = 32
_FOR_A_TASK = 3  # A pipe, a log and a port.
_FOR_A_WARM_TASK = 6
_FOR_A_GPU = 3  # Its two locks, and its MPS daemon's pipe.


def fit(settings: Settings, layout: Layout) -> Layout:
    """Return the layout, for --per-gpu auto with no more slots than the hard limit allows."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if not layout.is_auto or hard < 0:
        return layout
    fixed, per_task = _needs(settings, layout)
    per_device = min(max((hard - fixed) // per_task // layout.most_devices, 1), layout.tasks_per_device)
    return layout._replace(tasks_per_device=per_device, slots=per_device * layout.most_devices)


def check(settings: Settings, layout: Layout, tasks: int) -> int:
    """Return how many open files the job needs, or refuse it if the hard limit is lower."""
    fixed, per_task = _needs(settings, layout)
    slots = min(layout.slots, tasks)
    needed, hard = fixed + per_task * slots, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= hard < needed:
        option = "--per-gpu" if layout.gpus_per_device else "--slots"
        raise GpuhopError(
            f"{slots:,} tasks at once need {needed:,} open files, and the limit on {os.uname().nodename} is {hard:,} "
            f"(ulimit -Hn). That allows {max(hard - fixed, 0) // per_task:,} tasks: lower {option}, or raise the limit"
        )
    return needed


def raise_limit(settings: Settings, layout: Layout, tasks: int) -> None:
    """Raise the soft limit to twice what is needed, as far as the hard one allows."""
    wanted = 2 * check(settings, layout, tasks)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _needs(settings: Settings, layout: Layout) -> Tuple[int, int]:
    """Return how many open files the runner needs for itself, and for each task."""
    fixed = _FOR_THE_RUNNER + _FOR_A_GPU * layout.most_devices * layout.gpus_per_device
    return fixed, _FOR_A_WARM_TASK if settings.warm else _FOR_A_TASK
