"""These functions say what `--per-gpu auto` has found."""

import math
from collections.abc import Iterable

from ..remote.jobdir.packing import Limit, Packing
from ..remote.system.files import Json
from ..remote.system.formatting import count

_LIMITS = {
    Limit.PROGRESS: "more were no faster",
    Limit.GPU_MEMORY: "limited by GPU memory",
    Limit.HOST_MEMORY: "limited by host memory",
    Limit.CPUS: "limited by the CPUs",
    Limit.TASK_TIME: "limited by --task-time",
    Limit.UTILIZATION: "the tasks show no progress, and more might overfill the GPU",
    Limit.SLOTS: "the most that may run at once",
    Limit.TASKS: "there were too few tasks to try more",
}
_HIT = {Limit.GPU_MEMORY: "ran out of GPU memory", Limit.HOST_MEMORY: "ran out of host memory"}
_MOST_LINES = 4
_LARGE_ERROR = 0.2


def describe(packings: Iterable[Packing], is_running: bool) -> list[str]:
    """Return a sentence for each model of GPU, and for each shard that has found something else."""
    packings = list(packings)
    has_models = len({each.gpu for each in packings}) > 1
    by_result = {(each.gpu, each.fitting or each.best, each.limit): each for each in packings}
    return [_describe(each, has_models, is_running) for each in by_result.values()][:_MOST_LINES]


def describe_crowding(event: Json) -> str:
    """Return what befell the task of an "ended" event that is `crowded`."""
    limit, neighbors = Limit(event["crowded"]["limit"]), event["crowded"]["neighbors"]
    return f"{_HIT.get(limit, 'timed out')} beside {count(neighbors, 'other')}"


def _describe(packing: Packing, names_model: bool, is_running: bool) -> str:
    tasks = packing.fitting or packing.best
    parts = [f"{count(tasks, 'task')} on each {packing.gpu if names_model and packing.gpu else 'GPU'}"]
    if packing.limit:
        parts[0] += f" ({_LIMITS[packing.limit]})"
    gain = packing.gain and _gain(packing.gain, packing.gain_error, tasks)
    if tasks > 1 and gain:
        parts.append(f"{gain} as fast as one at a time")
    elif tasks > 1:
        parts.append("with no measure of the gain over one at a time")
    if is_running and packing.number != packing.best:
        parts.append(f"now trying {packing.number}")
    elif is_running and not packing.limit:
        parts.append("still measuring")
    return ", ".join(parts)


def _gain(gain: float, error: float, tasks: int) -> str | None:
    """Return the gain or, where tasks differ too much to tell it well, a range of two standard errors, or None."""
    if error < _LARGE_ERROR:
        return f"{min(gain, tasks):.1f}x"
    low, high = (min(max(gain * math.exp(side * 2 * error), 1), tasks) for side in (-1, 1))
    return f"{low:.1f}x to {high:.1f}x" if low > 1 or high < tasks else None
