"""These functions plan a submission: the job's stages that have not passed, and the job itself."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import backends
from ..backends.base import Backend, Plan
from ..backends.store import JobStore
from ..model.capabilities import Can
from ..model.status import Record, Status
from ..remote.jobdir.spec import Job, Settings, Submission
from ..remote.system.errors import GpuhopError
from . import stages

Warn = Callable[[str], None]
_IDLE_SECONDS = 1800.0  # Long enough for a torch.compile.


class PlannedStage(NamedTuple):
    """A `PlannedStage` is the plan for a stage, or for the job itself, which comes last."""

    record: Record
    job: Job
    plan: Plan

    @property
    def backend(self) -> Backend:
        return backends.connect(self.record.target)

    @property
    def store(self) -> JobStore:
        return self.backend.store(self.record)


def read_secrets(settings: Settings) -> dict[str, str]:
    """Return the values of the --secret variables from the environment, or refuse one that is not set."""
    if unset := [name for name in settings.secrets if not os.environ.get(name)]:
        raise GpuhopError(f"--secret {unset[0]}: that variable is not set. Export it first")
    return {name: os.environ[name] for name in settings.secrets}


def plan_stages(
    record: Record, job: Job, submission: Submission, status: Status | None, warn: Warn
) -> list[PlannedStage]:
    """Plan the stages that have not passed, and the job. `status` is None for a new job."""
    own = plan_one(record, job, submission)
    settings = own.plan.submission.settings
    if own.plan.rate and settings.gpus and settings.idle_stop is None:
        own = own._replace(plan=own.plan.with_settings(idle_stop=_IDLE_SECONDS))
        settings = own.plan.submission.settings
    known = {stage.record.name: stage for stage in status.stages} if status else {}
    planned = []
    for name in (name for name in record.stages if name not in known or known[name].state != "succeeded"):
        asked = Submission(known[name].submission + 1 if known else 1, stages.settings_of(settings, name, record))
        stage = stages.record_of(record, name)
        if name in (stages.PREPARE, stages.SMOKE) and submission.dependencies:  # They may need what those jobs make.
            if stage.target != record.target:
                raise GpuhopError("--after cannot go with a --prepare that runs on the login node, outside the queue")
            asked = asked._replace(dependencies=submission.dependencies)
        planned.append(plan_one(stage, stages.job_of(job, name, settings), asked))
    planned.append(own)
    if own.plan.rate:
        from . import budget

        spent = (status.cost or 0.0) + status.committed if status else 0.0
        plans = budget.allocate([stage.plan for stage in planned], len(submission.shards or range(job.shards)), spent)
        planned = [stage._replace(plan=each) for stage, each in zip(planned, plans, strict=True)]
    for warning in dict.fromkeys(line for stage in planned for line in stage.plan.advice):
        warn(warning)
    if (settings.notify or settings.on_end) and own.backend.kind.is_mirrored and job.shards > 1:
        warn("each pod may see only its own end, so --notify may wait for the next client, and --on-end may not run")
    # These need no warning: even with -d, the command waits for them.
    later = [stage for stage in planned if stage.job.name not in (stages.ENV, stages.CHECK) or stage is planned[-1]]
    if len(submitted_together(later)) < len(later):
        warn(
            f"on {record.target.name} only a client can start the next stage. If this command ends before the job "
            "itself has started, `gpuhop resume` or `gpuhop wait` goes on"
        )
    return planned


def submitted_together(planned: Sequence[PlannedStage]) -> Sequence[PlannedStage]:
    """Return the stages that can be submitted now: all if the target can chain them, or else the first."""
    chains = (
        Can.CHAINS in planned[0].backend.kind.capabilities and planned[0].record.target == planned[-1].record.target
    )
    return planned if chains else planned[:1]


def plan_one(record: Record, job: Job, submission: Submission) -> PlannedStage:
    """Plan one stage or job, and resolve its image where the runner starts the container."""
    backend, settings = backends.connect(record.target), submission.settings
    if backend.kind.runs_pods or not settings.image:
        if settings.mounts and not backend.kind.runs_pods:
            raise GpuhopError("--mount needs --image. Without one, the job sees the target's folders as they are")
        made = backend.plan(record, job, submission)
        return PlannedStage(record, job, made.with_settings(pod_image=made.container))
    from ..remote.containers import images

    found = backend.transport.call(images.resolve, record.folder, job, settings)
    made = backend.plan(record, job, submission._replace(settings=found.settings))
    return PlannedStage(record, job, made._replace(container=found.command, advice=found.warnings + made.advice))
