"""These functions write the batch script. It asks only for what the user asked for, and for the default GPU."""

import re
from typing import Optional, Tuple

from ...batch_script.directives import Directives, asks_for_gpus
from ...jobdir.batch_script import has_own_allocation
from ...jobdir.spec import Job, Settings
from ...system.errors import GpuhopError
from ..base import Config, ScriptHeader
from . import dependency, flags, resources, user_script


def request(job: Job, settings: Settings, config: Config) -> Tuple[Directives, Settings]:
    """Return the directives for resources, and the settings as the runner is to see them."""
    comment = {"comment": "".join(char if char.isprintable() else " " for char in job.name)}
    if has_own_allocation(job):
        of_script, settings = user_script.for_own_allocation(settings, config)
        return {**comment, **of_script}, settings
    if settings.directives is None:
        theirs = flags.parse([*config.get("sbatch_args", []), *settings.sbatch])
    else:
        theirs = user_script.for_shared_allocation(settings.directives, bool(settings.stage))
    theirs = flags.for_stage(theirs, settings.stage) if settings.stage else theirs
    if settings.stage in ("env", "python", "prepare") and config.get("prepare_on", "login") != "login":
        theirs.pop("partition", None)
        settings = settings._replace(partition=config["prepare_on"])
    nodes = settings.nodes or 1
    theirs = flags.with_gpus_for_each_node(theirs, nodes)
    gpus = _gpu_count(job, settings, config, theirs)
    ours: Directives = {"nodes": str(nodes)}
    if not asks_for_gpus(theirs):
        ours.update(resources.gpus(gpus, settings, config.get("gpu_request", "gres")))
    tasks = 1
    if settings.ranks_per_gpu:
        if not gpus:
            raise GpuhopError("--ranks-per-gpu needs -g here, so that Slurm can be asked for the right number of tasks")
        tasks = gpus * settings.ranks_per_gpu
        ours["ntasks-per-node"] = str(tasks)
    if settings.cpus:
        if settings.cpus % tasks:
            raise GpuhopError(f"--cpus {settings.cpus} is for a whole node, and cannot be split among {tasks} ranks")
        ours.update({"ntasks-per-node": str(tasks), "cpus-per-task": str(settings.cpus // tasks)})
    if settings.mem:
        ours.update(resources.memory(settings.mem, settings.cpus or tasks, gpus, config.get("mem_request", "mem")))
    if settings.time:
        ours.update(resources.time(settings.time))
    for name, value in (("partition", settings.partition), ("account", settings.account), ("qos", settings.qos)):
        if value or (name in config and name not in theirs):
            ours[name] = value or config[name]
    ours["requeue" if settings.requeue else "no-requeue"] = None
    if job.kind == "sweep" and nodes > 1:
        ours["no-kill"] = None  # The other nodes go on if one fails.
    if not flags.counts_tasks(theirs):
        ours.setdefault("ntasks-per-node", "1")  # Some sites refuse --nodes without a number of tasks.
    if "comment" not in theirs:
        ours.update(comment)
    return flags.merge(ours, theirs), settings._replace(gpus=gpus, nodes=nodes)


def render(job: Job, settings: Settings, config: Config, header: ScriptHeader) -> str:
    """Return the text of the batch script."""
    directives, _ = request(job, settings, config)
    if re.search(r"[\\\n\r]", header.folder):
        raise GpuhopError(f"Slurm cannot write a log under {header.folder!r}. Choose a `root` without backslashes")
    log = header.log.replace("%", "%%")
    if header.elements:
        log += ".%a"
        directives.update(user_script.array(settings.directives or {}, header.elements))
    everything = {"job-name": header.name, "output": log, "open-mode": "append", "chdir": header.folder, **directives}
    lines = ["#!/usr/bin/env bash"]  # Dash would drop exported functions, such as `module`.
    for key, value in everything.items():
        flag, separator = (f"--{key}", "=") if len(key) > 1 else (f"-{key}", " ")
        lines.append(f"#SBATCH {flag}" if value is None else f"#SBATCH {flag}{separator}{_quote(value)}")
    if job.script and "singleton" in (directives.get("dependency") or ""):
        lines.append(dependency.SINGLETON_REMARK)
    if directives.get("ntasks-per-node") == "1" and "cpus-per-task" not in directives and not has_own_allocation(job):
        lines.append("unset SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE")  # The user asked for no tasks.
    return "\n".join([*lines, header.command, ""])


def _gpu_count(job: Job, settings: Settings, config: Config, theirs: Directives) -> Optional[int]:
    """Return the number of GPUs on each node.

    None leaves it to the partition, or to a raw flag, and then a sweep takes what it is given.
    """
    if asks_for_gpus(theirs):
        count = flags.gpus_per_node(theirs, settings.nodes or 1)
        if settings.gpu_type or settings.gpus == 0 or (settings.gpus and count and settings.gpus != count):
            raise GpuhopError("-g and a raw sbatch flag both ask for GPUs, and differ. Keep one of them")
        if job.kind == "run" and not (count or settings.gpus):
            raise GpuhopError("add -g, to say how many GPUs the raw sbatch flag brings to each node")
        return count or settings.gpus
    if settings.slots:
        return 0
    if settings.gpus is None and config.get("gpu_request") != "none":
        return settings.gpus_per_task or 1
    return settings.gpus


def _quote(value: str) -> str:
    """Quote a value for an #SBATCH line, which sbatch reads itself, and not through a shell."""
    if re.fullmatch(r"[\w@%+=:,./&|*\[\]()-]+", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
