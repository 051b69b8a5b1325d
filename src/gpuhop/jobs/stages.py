"""These functions define the stages before a job. Each is a job of one task, in a folder beside the job's own."""

import re
from collections.abc import Sequence

from ..backends import kinds
from ..model.capabilities import Can
from ..model.options import without_gpus
from ..model.status import Record
from ..remote.checks import command_text
from ..remote.jobdir import paths
from ..remote.jobdir.spec import Job, Settings

ENV, CHECK, PYTHON, PREPARE, SMOKE = "env", "check", "python", "prepare", "smoke"
SECONDS_TO_SET_UP = 1200.0  # Allowed, beyond the work itself, for a machine's start and for --setup.

_NPROC = re.compile(r"--nproc[_-]per[_-]node[= ]+['\"]?(\d+)")


def record_of(record: Record, stage: str) -> Record:
    """Return the record of one of a job's stages. It may run on the target's login node."""
    target = record.target
    if stage in record.login_stages or (stage in (PYTHON, PREPARE) and target.settings.get("prepare_on") == "login"):
        target = kinds.login_node(target)
    return Record(
        paths.stage(record.id, stage), stage, "run", record.created, 1, paths.stage(record.folder, stage), target
    )


def awaited(record: Record) -> str | None:
    """Return the last of the stages that even -d waits for: short ones, after which only a client can go on."""
    can_chain = Can.CHAINS in kinds.of(record.target).capabilities and not record.login_stages
    return next((name for name in (CHECK, ENV) if name in record.stages and not can_chain), None)


def job_of(job: Job, stage: str, settings: Settings) -> Job:
    """Return the one-task job that a stage runs."""
    job = job._replace(
        id=paths.stage(job.id, stage), name=stage, total=1, shards=1, keep=[], done=[], stages=[], login_stages=[]
    )
    if stage == ENV:
        job = job._replace(sampler_env_is_optional=bool(settings.setup))
    elif job.sampler_env:
        job = job._replace(sampler_env=None)
    if stage == SMOKE and "calls" in job.tasks:  # It makes the first call, and waits for no others.
        return job._replace(tasks={**job.tasks, "calls": {**job.tasks["calls"], "client": None}})
    if stage == SMOKE:
        return job
    argv = ["bash", "-c", settings.prepare] if stage == PREPARE else ["true"]
    if stage == PYTHON:
        argv, job = job.tasks["python_check"], job._replace(inputs=[])
    elif stage == ENV:
        job = job._replace(inputs=[])
    elif stage == CHECK:
        job = job._replace(python_env=None)
    return job._replace(kind="run", tasks={"argv": argv}, task_dirs=False, parent=None, keeps_edits=False, script=None)


def settings_of(settings: Settings, stage: str, record: Record) -> Settings:
    """Return a stage's settings: one GPU's share of the CPUs and memory, and a GPU only for the smoke stage."""
    share = max(settings.gpus or 1, 1)
    one = settings._replace(
        stage=stage,
        is_shell=False,
        notify=None,
        on_end=None,
        warm=settings.warm and stage == SMOKE,
        checks_data=stage == CHECK,
        is_for_gpus=bool(settings.gpus),
        nodes=None,
        retries=0,
        requeue=False,
        task_time=None,
        task_idle=None,
        stop_on_nan=stage == SMOKE,
        minimize=None,
        maximize=None,
        prune=None,
        per_gpu=None,
        per_gpu_auto=False,
        gpus_per_task=None,
        tasks_per_node=None,
        slots=None,
        cpus=(settings.cpus + share - 1) // share if settings.cpus else settings.cpus,
        mem=settings.mem // share if settings.mem else settings.mem,
    )
    if stage == ENV:  # It may run on a login node, where --setup has no place.
        one = one._replace(setup=[], entries=[], check=False)
    if stage != SMOKE:
        # Many Slurm sites refuse a job that has no time limit.
        is_queued = kinds.of(record.target).scheduler and stage not in record.login_stages
        limit = settings.time if is_queued else None
        if limit and stage == ENV:
            limit = max(limit, SECONDS_TO_SET_UP)
        return without_gpus(one)._replace(idle_stop=0.0, time=limit)
    span = settings.smoke or 0.0
    gpus, time_limit = settings.gpus, settings.time
    if settings.slots:
        gpus = 0
    elif gpus:
        gpus = 1
    if time_limit:
        time_limit = max(min(time_limit, span + SECONDS_TO_SET_UP), span + 60)
    return one._replace(gpus=gpus, env={**settings.env, **settings.smoke_env}, time=time_limit)


def hard_coded_processes(arguments: Sequence[str]) -> str | None:
    """Return a warning if the command, or a shell script that it names, fixes torchrun's number of processes."""
    for where, text in command_text.of_shell(arguments, ".").items():
        if found := next((match for match in _NPROC.finditer(text) if int(match[1]) > 1), None):
            return (
                f"{where} has {found[0]}, but the smoke stage has one GPU, so it will probably fail. "
                "Leave the flag out: torchrun then starts a process for each GPU that it has"
            )
    return None
