"""These types declare the command's options as Python keywords, and `to_flags` parses their values."""

import datetime
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ..config.load import parse_option
from ..model.options import OPTIONS
from ..model.spelling import suggestion
from ..remote.system.errors import GpuhopError

if TYPE_CHECKING:
    from .jobs import Job

Path = str | os.PathLike[str]
Duration = str | datetime.timedelta
Several = str | Sequence[str]


class _CommonOptions(TypedDict, total=False):
    """These are the keywords that `run`, `sweep`, `sbatch`, `map` and `Job.resume` all take.

    Each is the command's option of that name, with `_` for `-`. None is the same as leaving it out.
    """

    gpus: int | float | str | None
    mps: bool
    share: bool
    no_bind: bool
    time: Duration | None
    grace: Duration | float | None
    save_signal: str | None
    idle_stop: Duration | None
    task_idle: Duration | None
    stop_on_nan: bool
    max_cost: float | None
    wait_for_stock: Duration | None
    nodes: int | None
    cpus: int | None
    mem: str | None
    partition: str | None
    account: str | None
    qos: str | None
    sbatch: Several | None
    node_pool: Several | None
    patch: Several | None
    requeue: bool
    max_requeues: int | None
    env: Mapping[str, object] | None
    allow: Several | None
    no_check: bool
    debug: str | None
    notify: str | None
    on_end: str | None
    yes: bool


class ResumeOptions(_CommonOptions, total=False):
    """These add the keywords that a batch script does not take."""

    smoke_env: Mapping[str, object] | None
    profile: bool
    profile_window: str | None
    profile_stacks: bool


class _NewJobOptions(_CommonOptions, total=False):
    """These are the keywords that any new job takes."""

    job: str | None
    on: str | None
    name: str | None
    prepare: str | None
    prepare_again: bool
    image: Path | None
    mount: Several | None
    workdir: Path | None
    python_env: Path | None
    pip: Several | None
    setup: Several | None
    secret: Several | None
    snapshot: bool
    in_place: bool
    data: Path | Sequence[Path] | None
    keep: Several | None
    from_: "str | Job | None"
    after: "str | Job | Sequence[str | Job] | None"


class _StartOptions(_NewJobOptions, ResumeOptions, total=False):
    """These are the keywords of any new job that is not a batch script."""

    smoke: Duration | None
    smoke_until: str | None


class RunOptions(_StartOptions, total=False):
    """These are the keywords of `run`."""

    ranks_per_gpu: int | None
    port: int | Several | Sequence[int] | None
    tensorboard: Path | None


class _TaskLimits(TypedDict, total=False):
    """These are the keywords that say how a sweep or an array runs its tasks. `Job.resume` may change them."""

    per_gpu: int | Literal["auto"] | None
    gpus_per_task: int | None
    slots: int | None
    task_time: Duration | None
    retries: int | None


class _SweepLimits(_TaskLimits, total=False):
    """These add the keywords for warm starts."""

    warm: bool
    preload: Several | None


class AnyResumeOptions(ResumeOptions, _SweepLimits, total=False):
    """These are the keywords of `Job.resume`, for a run or a sweep."""

    ranks_per_gpu: int | None


class MapOptions(_StartOptions, _SweepLimits, total=False):
    """These are the keywords of `map` and `Executor`."""

    jobs: int | None
    task_dirs: bool


class _TaskSources(TypedDict, total=False):
    """These are the keywords that give a sweep its tasks."""

    file: Path | None
    format: str | None
    param: Mapping[str, object] | None
    table: Path | None
    samples: int | None


class SweepOptions(MapOptions, _TaskSources, total=False):
    """These are the keywords of `sweep`."""

    unfinished: bool
    sampler: str | None
    sample_seed: int | None
    minimize: str | None
    maximize: str | None
    prune: str | None
    pattern: Several | None
    wandb: Path | None


class ExtendOptions(ResumeOptions, _SweepLimits, _TaskSources, total=False):
    """These are the keywords of `Job.extend`."""


class SbatchOptions(_NewJobOptions, _TaskLimits, total=False):
    """These are the keywords of `sbatch`."""

    jobs: int | None
    unfinished: bool


def to_flags(function: str, known: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords as the command line would have parsed them. `known` is one of the classes above."""
    flags = {}
    for keyword, value in keywords.items():
        name = keyword.rstrip("_").replace("_", "-")
        if keyword not in known.__annotations__:
            hint = suggestion("on" if keyword == "target" else keyword, known.__annotations__)
            raise TypeError(f"{function}() takes no keyword '{keyword}'.{hint}")
        if name in ("after", "from"):
            value = _with_job_ids(value)
        if value is not None and name in OPTIONS:
            try:
                flags[name] = parse_option(name, _to_config_value(value))
            except ValueError as error:
                raise GpuhopError(f"{keyword}: {error}") from None
    return flags


def check_most_calls(max_tasks_per_child: object) -> None:
    """Refuse what the standard library's pools refuse for that keyword."""
    if max_tasks_per_child is None:
        return
    if not isinstance(max_tasks_per_child, int):
        raise TypeError("max_tasks_per_child must be an integer, or None")
    if max_tasks_per_child < 1:
        raise ValueError("max_tasks_per_child must be at least 1")


def _to_config_value(value: Any) -> Any:
    """Convert a Python value to one that a config file could have held."""
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {key: str(each) if isinstance(each, bool) else _to_config_value(each) for key, each in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [str(each) if isinstance(each, bool) else _to_config_value(each) for each in value]
    return value


def _with_job_ids(value: Any) -> Any:
    """Return the value with the id of each `Job` in its place."""
    if isinstance(value, list | tuple):
        return [getattr(each, "id", each) for each in value]
    return getattr(value, "id", value)
