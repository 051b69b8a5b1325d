"""The stages before a job. Each is a job of one task, in a folder beside the real one."""

import os
import re
from collections.abc import Sequence

from .. import backends
from ..model.options import without_gpus
from ..model.status import Record, Status
from ..remote.jobdir import paths
from ..remote.jobdir.spec import Job, Settings

CHECK, PYTHON, PREPARE, SMOKE = "check", "python", "prepare", "smoke"
SECONDS_TO_SET_UP = 1200.0  # Allowed, beyond the work itself, for a machine's start and for --setup.

_NPROC = re.compile(r"--nproc[_-]per[_-]node[= ]+['\"]?(\d+)")
_VERBS = {"timeout": "timed out", "lost": "is lost", "preempted": "was preempted", "oom": "failed"}


def record_of(record: Record, stage: str) -> Record:
    target = record.target
    if stage in (PYTHON, PREPARE) and target.settings.get("prepare_on") == "login":
        target = target._replace(kind="ssh")
    return Record(
        paths.stage(record.id, stage), stage, "run", record.created, 1, paths.stage(record.folder, stage), target
    )


def job_of(job: Job, stage: str, settings: Settings) -> Job:
    job = job._replace(id=paths.stage(job.id, stage), name=stage, total=1, shards=1, keep=[], done=[], stages=[])
    if stage == SMOKE:
        return job
    argv = ["bash", "-c", settings.prepare] if stage == PREPARE else ["true"]
    if stage == PYTHON:
        argv, job = job.tasks["python_check"], job._replace(inputs=[])
    return job._replace(kind="run", tasks={"argv": argv}, task_dirs=False, parent=None, keeps_edits=False)


def settings_of(settings: Settings, stage: str, record: Record) -> Settings:
    share = max(settings.gpus or 1, 1)
    one = settings._replace(
        stage=stage,
        is_shell=False,
        warm=settings.warm and stage == SMOKE,
        checks_data=stage == CHECK,
        is_for_gpus=bool(settings.gpus),
        nodes=None,
        retries=0,
        requeue=False,
        task_time=None,
        per_gpu=None,
        gpus_per_task=None,
        tasks_per_node=None,
        slots=None,
        cpus=settings.cpus and -(-settings.cpus // share),
        mem=settings.mem and settings.mem // share,
    )
    if stage != SMOKE:
        # Many Slurm sites refuse a job that has no time limit.
        return without_gpus(one)._replace(idle_stop=0.0, time=settings.time if record.target.kind == "slurm" else None)
    span = settings.smoke or 0.0
    return one._replace(
        gpus=0 if settings.slots else settings.gpus and 1,
        env={**settings.env, **settings.smoke_env},
        time=settings.time and max(min(settings.time, span + SECONDS_TO_SET_UP), span + 60),
    )


def hard_coded_processes(words: Sequence[str]) -> str | None:
    """A warning, if the command or a shell script that it names fixes torchrun's number of processes."""
    texts = {"the command": " ".join(words)}
    for word in " ".join(words).split():
        if word.endswith(".sh") and os.path.isfile(word):
            with open(word, errors="replace") as script:
                texts[word] = re.sub(r"(?m)^\s*#.*", "", script.read(1 << 20))
    for where, text in texts.items():
        if found := next((match for match in _NPROC.finditer(text) if int(match[1]) > 1), None):
            return (
                f"{where} has {found[0]}, but the smoke stage has one GPU, so it will probably fail. "
                "Leave the flag out: torchrun then starts a process for each GPU that it has"
            )
    return None


def statuses(records: Sequence[Record], patiently: bool = False) -> list[Status]:
    """Of jobs on one target, each with what its stages say."""
    by_kind: dict[str, list[Record]] = {}
    for record in records:
        for each in [*(record_of(record, stage) for stage in record.stages), record]:
            by_kind.setdefault(each.target.kind, []).append(each)
    asked = (backends.connect(group[0].target).status(group, patiently) for group in by_kind.values())
    found = {status.record.id: status for group in asked for status in group}
    return [
        _overlay(found[record.id], [found[paths.stage(record.id, stage)] for stage in record.stages])
        for record in records
    ]


def _overlay(own: Status, stages: list[Status]) -> Status:
    if not stages or not own.shards:
        return own
    legs = [*stages, own]
    costs = [leg.cost for leg in legs if leg.cost is not None]
    status = own._replace(
        stages=tuple(stages),
        cost=sum(costs) if costs else None,
        rate=sum(leg.rate for leg in legs),
        committed=sum(leg.committed for leg in legs),
        updated=max(leg.updated for leg in legs),
    )
    position = next((n for n, stage in enumerate(stages) if stage.state != "succeeded"), len(stages))
    leg = legs[position]
    name = None if leg is own else leg.record.name
    if position and not leg.submission and leg.shards and leg.state != "cancelled":
        reason = f"its {stages[position - 1].record.name} stage has passed. To go on: gpuhop resume {own.record.id}"
        every = tuple(range(len(own.shards)))
        return status._replace(state="queued", reason=reason, stage=name, needs_submit=every, is_final=False)
    if leg is own:
        return status
    if leg.has_ended:
        for later in reversed(legs[position + 1 :]):
            if later.submission and not later.has_ended:
                backends.connect(later.record.target).cancel(later, 0.0)
    how = _VERBS.get(leg.state, leg.state) if leg.has_ended else f"is {leg.state}"
    reason = f"its {name} stage {how}" + f": {leg.reason}" * bool(leg.reason)
    return status._replace(
        state=leg.state,
        reason=leg.reason if leg.state == "cancelled" else reason,
        exit_code=leg.exit_code,
        native_id=own.native_id or leg.native_id,
        stage=name,
        seconds=leg.seconds,
        is_final=leg.is_final,
        is_unreadable=leg.is_unreadable,
        is_elsewhere=leg.is_elsewhere,
    )
