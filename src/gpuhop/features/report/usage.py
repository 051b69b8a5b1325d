"""These functions work out how busy a job's GPUs were, and advise on how to use them better."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...remote.jobdir.spec import Job, Settings
from ...remote.system import formatting
from ...remote.system.files import Json

MIN_SAMPLES = 3

_IDLE_PERCENT = 0.5
_LOW_PERCENT = 40
_TARGET_PERCENT = 90
_USABLE_MEMORY = 0.9
_MAX_PER_GPU = 8
_GPUS_NAMED = 8


class Reading(NamedTuple):
    """A `Reading` is the use of one GPU during one row of `usage.jsonl`."""

    gpu: str
    start: str
    time: float  # When the period ended.
    seconds: float
    samples: int  # 0 if the driver reported no utilisation.
    percent: float
    tasks: float
    megabytes: float
    task_megabytes: float
    capacity: float


class GpuUse(NamedTuple):
    """A `GpuUse` summarises all readings of one GPU."""

    gpu: str
    percent: float
    peak_megabytes: float | None
    total_megabytes: float | None
    seconds: float


class Usage(NamedTuple):
    """A `Usage` summarises the GPU use of a job."""

    percent: float  # Over all starts.
    gpus: list[GpuUse]  # Only those of the newest starts.
    idle_cost: float | None
    is_shared: bool
    advice: list[str]

    def describe(self) -> str:
        """Return a sentence such as "Its GPU was 40% busy", without a full stop."""
        subject = "GPU was" if len(self.gpus) == 1 else f"{len(self.gpus)} GPUs were"
        return f"Its {subject} {self.in_brief()}"

    def in_brief(self) -> str:
        """Return text such as "40% busy", followed by the peak memory and the cost of idle time if known."""
        text = f"{self.percent:.0f}% busy"
        if self.is_shared:
            text += " (counting others' work)"
        fullest = max(self.gpus, key=lambda gpu: gpu.peak_megabytes or 0)
        if fullest.peak_megabytes and fullest.total_megabytes:
            text += (
                f", with at most {fullest.peak_megabytes / 1024:.1f} of {fullest.total_megabytes / 1024:.0f} GB in use"
            )
        if self.idle_cost is not None:
            about = "about " if self.idle_cost >= 0.005 else ""
            text += f". Idle time cost {about}{formatting.money(self.idle_cost)}"
        return text

    def to_json(self) -> Json:
        return {
            "busy_percent": round(self.percent, 1),
            "idle_cost": None if self.idle_cost is None else round(self.idle_cost, 4),
            "advice": self.advice,
            "gpus": [gpu._asdict() for gpu in self.gpus],
        }


def parse(rows: Iterable[Json], start: str, prefix: str) -> list[Reading]:
    """Return the readings in the rows of one start's `usage.jsonl`, skipping damaged rows.

    `prefix` is put before the name of each GPU.
    """
    found: list[Reading] = []
    for row in rows:
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
            found += [
                Reading(
                    f"{prefix}{row['node']} GPU {gpu['gpu']}".strip().replace("  ", " "),
                    start,
                    float(row["time"]),
                    float(row["seconds"]),
                    int(gpu["samples"]),
                    *(float(gpu.get(name) or 0) for name in Reading._fields[5:]),
                )
                for gpu in row["gpus"]
            ]
    return found


def assess(
    readings: Sequence[Reading], newest: Sequence[str], job: Job, settings: Settings, cost: float | None
) -> Usage | None:
    """Summarise a job's readings, or return None if there are too few.

    The `newest` starts must have enough samples, and samples must cover at least half of the time.
    """
    known = [each for each in readings if each.samples and each.seconds > 0]
    latest = [each for each in known if each.start in newest]
    by_gpu: dict[str, list[Reading]] = {}
    for each in latest:
        by_gpu.setdefault(each.gpu, []).append(each)
    sampled = [name for name, own in by_gpu.items() if sum(each.samples for each in own) >= MIN_SAMPLES]
    if not sampled or _seconds(known) < _seconds(readings) / 2:
        return None
    gpus = [
        GpuUse(
            name,
            round(_percent(own), 1),
            max(each.megabytes for each in own) or None,
            own[-1].capacity or None,
            round(_seconds(own), 2),
        )
        for name, own in by_gpu.items()
    ]
    is_shared = bool(settings.share or settings.gpu_fraction)
    idle = [gpu.gpu for gpu in gpus if gpu.percent < _IDLE_PERCENT and gpu.gpu in sampled]
    advice = [_of_idle_gpus(idle, len(gpus), job, settings, latest)] if idle else []
    working = [each for each in latest if each.gpu not in idle]
    if len(idle) < len(sampled) and not is_shared:
        advice += _of_light_tasks(working, job, settings)
    percent = _percent(known)
    idle_cost = None if cost is None else cost * (1 - percent / 100)
    return Usage(percent, gpus, idle_cost, is_shared, [] if settings.is_shell else advice)


def _of_idle_gpus(idle: list[str], count: int, job: Job, settings: Settings, readings: list[Reading]) -> str:
    """Return advice for a job in which some or all of the `count` GPUs did nothing."""
    if len(idle) == count:
        subject = "Its GPU" if count == 1 else f"All {count} GPUs"
        return f"{subject} did nothing in any sample. If the code needs no GPU, use -g 0"
    named = ", ".join(idle[:_GPUS_NAMED])
    if len(idle) > _GPUS_NAMED:
        named += ", ..."
    text = f"{len(idle)} of {count} GPUs did nothing ({named}). "
    used = count - len(idle)
    fewer = f"-g {used}" if (settings.nodes or 1) * job.shards == 1 else "fewer GPUs"
    if job.kind == "run":
        return f"{text}Ask for {fewer}, or start a process for each GPU, as torchrun does"
    if not any(each.tasks for each in readings if each.gpu in idle):
        return f"{text}No task ran there: ask for {fewer}"
    if (settings.gpus_per_task or 1) > 1:
        return f"{text}Lower --gpus-per-task, or start a process for each GPU, as torchrun does"
    return f"{text}See that tasks use the GPU in CUDA_VISIBLE_DEVICES, and do not choose their own"


def _of_light_tasks(readings: list[Reading], job: Job, settings: Settings) -> list[str]:
    """Return advice if tasks use only a small part of their GPUs.

    Only the time in which tasks ran counts, so that neither setup nor the tail of a sweep does.
    """
    task_seconds = sum(each.tasks * each.seconds for each in readings)
    if not task_seconds:
        return []
    share = sum(each.percent * each.seconds for each in readings if each.tasks) / task_seconds
    current_per_gpu = max(settings.per_gpu or settings.ranks_per_gpu or 1, round(max(each.tasks for each in readings)))
    if settings.per_gpu_auto:  # The number has changed, and its highest was only tried.
        current_per_gpu = round(task_seconds / _seconds(each for each in readings if each.tasks))
    is_mostly_idle = share * current_per_gpu < _LOW_PERCENT
    if job.kind == "sweep" and (settings.gpus_per_task or 1) == 1 and share and not settings.per_gpu_auto:
        memory = max((each.task_megabytes / each.capacity for each in readings if each.capacity), default=0)
        by_tasks = math.ceil(job.total / len({each.gpu for each in readings}))
        room = min(int(_TARGET_PERCENT / share), int(_USABLE_MEMORY / (memory or 1e-9)), by_tasks)
        fitting = min(room, _MAX_PER_GPU)
        if (fitting > current_per_gpu or (is_mostly_idle and room > current_per_gpu)) and not settings.tasks_per_node:
            held = f"and {max(memory, 0.01):.0%} of its memory. Try" if memory else "and if memory allows, try"
            fixed = f"--per-gpu {fitting}, or " if fitting > current_per_gpu else ""
            return [f"A task uses about {share:.0f}% of a GPU's time {held} {fixed}--per-gpu auto"]
    if is_mostly_idle:
        return ["The GPUs in use mostly waited. To see for what, run it with --profile"]
    return []


def _seconds(readings: Iterable[Reading]) -> float:
    return sum(each.seconds for each in readings)


def _percent(readings: Sequence[Reading]) -> float:
    """Return the mean utilisation, weighted by time."""
    return sum(each.percent * each.seconds for each in readings) / _seconds(readings)
