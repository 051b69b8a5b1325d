"""These functions size the job in which a script's elements run as tasks, and apply a `resume` to a script's job."""

import math
from typing import Any

from ....backends.base import Backend
from ....model.options import Options
from ....remote.batch_script import directives, request, values
from ....remote.jobdir.batch_script import has_own_allocation
from ....remote.jobdir.spec import Job, Settings
from ....remote.system import formatting
from ....remote.system.errors import GpuhopError
from ...plan import Warn
from .read import checked, typed_directives
from .resolve import PACKING_OPTIONS, Resolved

_ELEMENTS_WITH_CPUS = 4  # On each GPU, with --per-gpu auto.
_SECONDS_TO_START = 120.0  # For the runner, --setup and the last element's grace period.
# At a resume, each of these is changed by gpuhop's option for it, or not at all.
_FIXED = (
    *("job-name", "array", "chdir", "export", "clusters", "nodes", "time", "partition", "account", "qos"),
    *directives.CPU_FLAGS,
    *directives.MEMORY_FLAGS,
    *directives.TASK_FLAGS,
)


def count_shards(resolved: Resolved, total: int) -> int:
    """Return the number of scheduler jobs or pods."""
    if resolved.has_own_allocation:
        return total
    array = resolved.script.array
    return min(int(resolved.options.get("jobs", 1)), total, (array and array.limit) or total)


def fit(resolved: Resolved, flags: Options, settings: Settings, backend: Backend, warn: Warn) -> Settings:
    """Return the settings of the whole job. Those given hold what one element asks for, unless a flag says more."""
    script = resolved.script
    settings = settings._replace(directives=script.directives)
    if resolved.has_own_allocation:
        return settings._replace(time=settings.task_time or settings.time, task_time=None)
    total = len(script.array.indices) if script.array else 1
    shards = count_shards(resolved, total)
    if script.array:
        settings = _with_gpus_for_elements(settings, flags, backend)
    if script.array and backend.kind.has_queue:
        settings = _with_room_for_elements(settings, flags, total, shards, backend)
    if "time" in flags and "task-time" in flags:
        return settings
    settings = settings._replace(task_time=settings.task_time or settings.time)
    return _with_time_for_elements(settings, total, shards, backend, warn)


def resumed(job: Job, flags: Options, settings: Settings) -> tuple[Options, Settings]:
    """Return the flags of a `resume` as they apply to a script's job, and its settings with any new directives."""
    changed: dict[str, Any] = dict(flags)
    typed = typed_directives(changed.pop("sbatch", []))
    if (fixed := [name for name in typed if name in _FIXED]) or directives.asks_for_gpus(typed):
        raise GpuhopError(
            f"`resume` cannot change --{fixed[0] if fixed else 'gres'} through --sbatch. "
            "Use gpuhop's own option for it, or run `gpuhop sbatch` again"
        )
    if wrong := [name for name in flags if name in ("ranks-per-gpu", "warm", "preload", "smoke-env", "profile")]:
        raise GpuhopError(f"--{wrong[0]} is not an option of `sbatch`, which started job {job.id}")
    if has_own_allocation(job):
        if packing := [name for name in PACKING_OPTIONS if name in flags]:
            raise GpuhopError(
                f"each element of job {job.id} is a Slurm job. To pack those that are left, start a new job: "
                f"gpuhop sbatch --from {job.id} --unfinished --{packing[0]} {flags[packing[0]]} {job.tasks['argv'][0]}"
            )
        if "task-time" in changed:
            changed["time"] = changed.pop("task-time")
    elif flags.get("nodes", 1) > 1:
        raise GpuhopError(f"the script of job {job.id} runs on one machine, so it cannot have --nodes {flags['nodes']}")
    elif "time" in changed and "task-time" not in changed:
        changed["task-time"] = changed.pop("time")
    return changed, settings._replace(directives=checked(directives.override(settings.directives or {}, typed)))


def refit(job: Job, flags: Options, settings: Settings, backend: Backend, warn: Warn) -> Settings:
    """Return the settings with the job's time worked out again, if a `resume` has changed that of an element."""
    if has_own_allocation(job) or "time" in flags or "task-time" not in flags:
        return settings
    return _with_time_for_elements(settings, job.total, job.shards, backend, warn)


def _with_gpus_for_elements(settings: Settings, flags: Options, backend: Backend) -> Settings:
    """Return the settings with the script's GPUs for each task. -g is those of the whole job, as in any sweep."""
    if settings.gpus == 0 or settings.slots:
        return settings
    asked = request.of(settings.directives or {}).gpus
    if not (asked or settings.gpus or settings.per_gpu or settings.per_gpu_auto or settings.gpus_per_task):
        return settings._replace(gpus=0)
    each = settings.gpus_per_task or min(asked or 1, settings.gpus or asked or 1)
    gpus = settings.gpus if "gpus" in flags or not asked else None
    if gpus and gpus % each:
        raise GpuhopError(f"-g {gpus} is the whole job's GPUs, so it must be a multiple of each element's {each}")
    return settings._replace(gpus_per_task=each, gpus=gpus or (each if backend.kind.has_queue else None))


def _with_room_for_elements(settings: Settings, flags: Options, total: int, shards: int, backend: Backend) -> Settings:
    """Return the settings with CPUs and memory for all the elements that run at once."""
    cpus_of_each = request.of(settings.directives or {}).cpus or 1
    if not settings.gpus and not settings.slots:
        settings = settings._replace(slots=max(flags.get("cpus", 1) // cpus_of_each, 1))
    at_once = _elements_at_once(settings, total, shards)
    with_cpus = min(at_once * _ELEMENTS_WITH_CPUS, math.ceil(total / shards)) if settings.per_gpu_auto else at_once
    if "cpus" not in flags and (settings.cpus or (backend.kind.scheduler and with_cpus > 1)):
        cpus = (settings.cpus or 1) * with_cpus
        settings = settings._replace(cpus=min(cpus, backend.largest_job(settings).cpus or cpus))
    if "mem" not in flags and settings.mem:
        settings = settings._replace(mem=settings.mem * at_once)
    return settings


def _with_time_for_elements(settings: Settings, total: int, shards: int, backend: Backend, warn: Warn) -> Settings:
    """Return the settings with time for every element to reach its limit, where the job must state a time."""
    if not (settings.task_time and (backend.kind.scheduler or backend.kind.charges)):
        return settings._replace(time=None)
    rounds = math.ceil(total / shards / _elements_at_once(settings, total, shards))
    needed = rounds * settings.task_time + _SECONDS_TO_START
    longest = backend.largest_job(settings).seconds
    if longest and needed > longest:
        warn(
            f"the job gets {formatting.duration(longest)}, the most here, and its elements may take "
            f"{formatting.duration(needed)}. With --requeue it goes on by itself; otherwise `resume` runs the rest"
        )
    return settings._replace(time=min(needed, longest or needed))


def _elements_at_once(settings: Settings, total: int, shards: int) -> int:
    """Return how many elements one of the job's allocations runs at a time: with --per-gpu auto, at least."""
    slots = settings.slots or (settings.gpus or 1) // (settings.gpus_per_task or 1) * (settings.per_gpu or 1)
    array = request.value(settings.directives or {}, "array", values.array)
    return min(slots, math.ceil(min(total, (array and array.limit) or total) / shards)) if array else 1
