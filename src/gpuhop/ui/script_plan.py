"""These functions say, for `sbatch --dry-run`, how a script was read and which job of gpuhop.toml equals it."""

import math
import re
from typing import Any

from ..jobs.create.draft import Draft
from ..model.capabilities import Can
from ..model.options import per_gpu_as_typed
from ..remote.batch_script import directives, request
from ..remote.batch_script.options import as_flags
from ..remote.jobdir.batch_script import INDEX, array_indices
from ..remote.jobdir.spec import Settings
from ..remote.system import formatting

# A named job says these by options of its own, or has no need of them.
_NOT_RAW = (*directives.NOT_FOR_SLURM, *directives.IN_SETTINGS, "export")


def settings_of_an_element(draft: Draft) -> Settings:
    """Return the job's settings, with the time of one element and a number for its GPUs."""
    settings = draft.plan.submission.settings
    gpus = settings.gpus if settings.gpus is not None else settings.gpus_per_task or 0
    return settings._replace(time=settings.task_time or settings.time, gpus=gpus, nodes=settings.nodes or 1)


def rows(draft: Draft) -> list[tuple[str, str]]:
    """Return a row for each directive that was read."""
    assert draft.batch_script
    return [("directive", flag) for flag in as_flags(draft.batch_script.script.directives)]


def named_job(draft: Draft) -> str:
    """Return the section of gpuhop.toml that runs the same, with a comment for what it cannot say."""
    import tomlkit

    assert draft.batch_script
    script, job, settings = draft.batch_script.script, draft.job, settings_of_an_element(draft)
    can = draft.handle.backend.kind.capabilities
    asked = request.of(script.directives)
    table: dict[str, Any] = {
        "on": draft.handle.record.target.name,
        "command": [*directives.interpreter(script.text), script.path, *script.arguments],
        "gpus": f"{settings.gpu_type}:{settings.gpus}" if settings.gpu_type else settings.gpus,
        "cpus": settings.cpus,
        "mem": f"{settings.mem >> 20}M" if settings.mem else None,
        **{name: getattr(settings, name) for name in ("partition", "account", "qos", "image")},
        "workdir": draft.options.get("workdir"),
        "env": dict(settings.env) or None,
        "allow": ["sbatch-lines"],
    }
    if settings.time:
        table["task-time" if script.array else "time"] = f"{settings.time:.10g}s"
    if script.array:
        table["param"] = {INDEX: ",".join(formatting.ranges(array_indices(job))).replace("-", "..")}
        table["env"] = {**settings.env, "SLURM_ARRAY_TASK_ID": f"{{gpuhop.param.{INDEX}}}"}
        table["gpus-per-task"] = settings.gpus_per_task or settings.gpus or None
        table["per-gpu"] = per_gpu_as_typed(settings)
        table["jobs"] = min(job.shards, script.array.limit or job.shards) if job.shards > 1 else None
        if Can.SBATCH in can and (whole := draft.plan.submission.settings.time):
            table["time"] = f"{whole * math.ceil(job.shards / (table['jobs'] or 1)):.10g}s"
    if Can.SBATCH in can:
        table["sbatch"] = as_flags(directives.without_gpus(directives.without(script.directives, _NOT_RAW))) or None
    remarks = []
    if asked.nodes > 1:
        table["nodes"] = settings.nodes
        remarks.append("A job's command starts once on each node, so take the srun out of the script.")
    elif asked.tasks_per_node > 1:
        remarks.append(f"For the {asked.tasks_per_node} tasks of its srun, use ranks-per-gpu, and take the srun out.")
    if script.directives.keys() & {"output", "error"}:
        remarks.append("Its output is in `gpuhop logs`, and not in the files of --output and --error.")
    if "signal" in script.directives:
        remarks.append("In place of --signal and a requeue of its own, use save-signal and requeue.")
    section = tomlkit.table()
    for name, value in table.items():
        if isinstance(value, dict):
            section[name] = tomlkit.inline_table()
            section[name].update(value)
        elif value is not None:
            section[name] = value
    name = re.sub(r"[^\w-]+", "-", job.name, flags=re.ASCII).strip("-") or "job"
    return tomlkit.dumps({"jobs": {name: section}}) + "".join(f"# {remark}\n" for remark in remarks)
