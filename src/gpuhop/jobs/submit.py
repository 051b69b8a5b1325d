"""The steps that a first submission and a resume share."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import backends
from ..backends.base import Backend, Plan
from ..model.capabilities import Can
from ..model.status import Record, Status
from ..remote.jobdir import submissions
from ..remote.jobdir.spec import Job, Settings, Submission
from ..remote.system.errors import GpuhopError
from ..remote.system.files import known_fields
from ..transport import Unreachable
from . import stages

Say = Callable[[str], None]

_IDLE_SECONDS = 1800.0  # Long enough for a torch.compile.


class PlannedStage(NamedTuple):
    """A stage, or the job itself, which is the last."""

    record: Record
    job: Job
    plan: Plan

    @property
    def backend(self) -> Backend:
        return backends.connect(self.record.target)


class SubmissionUnconfirmed(GpuhopError):
    """The job may have been submitted, so its record must stay."""

    def __init__(self, job_id: str, why: object) -> None:
        super().__init__(
            f"it is unclear whether job {job_id} was submitted: {why}\n"
            f"Do not submit it again. `gpuhop status {job_id}` will tell, and if it is lost, "
            f"`gpuhop resume {job_id}` submits it"
        )


class PartlySubmitted(GpuhopError):
    """A stage has been submitted, and must be cancelled if the job is given up."""


def read_secrets(settings: Settings) -> dict[str, str]:
    if unset := [name for name in settings.secrets if not os.environ.get(name)]:
        raise GpuhopError(f"--secret {unset[0]}: that variable is not set. Export it first")
    return {name: os.environ[name] for name in settings.secrets}


def plan(record: Record, job: Job, submission: Submission, status: Status | None, warn: Say) -> list[PlannedStage]:
    """The stages that have not passed, and the job. `status` is None for a new job."""
    own = _plan_one(record, job, submission)
    settings = own.plan.submission.settings
    if own.plan.rate and settings.gpus and settings.idle_stop is None:
        own = own._replace(plan=own.plan.with_settings(idle_stop=_IDLE_SECONDS))
        settings = own.plan.submission.settings
    known = {stage.record.name: stage for stage in status.stages} if status else {}
    planned = []
    for name in (name for name in record.stages if name not in known or known[name].state != "succeeded"):
        asked = Submission(known[name].submission + 1 if known else 1, stages.settings_of(settings, name, record))
        planned.append(_plan_one(stages.record_of(record, name), stages.job_of(job, name, settings), asked))
    planned.append(own)
    if own.plan.rate:
        from . import budget

        spent = (status.cost or 0.0) + status.committed if status else 0.0
        plans = budget.allot([stage.plan for stage in planned], len(submission.shards or range(job.shards)), spent)
        planned = [stage._replace(plan=each) for stage, each in zip(planned, plans, strict=True)]
    for warning in dict.fromkeys(line for stage in planned for line in stage.plan.advice):
        warn(warning)
    proper = [
        stage for stage in planned if stage.job.name != stages.CHECK or stage is planned[-1]
    ]  # Even -d stays for that one.
    if len(_at_once(proper)) < len(proper):
        warn(
            f"on {record.target.name} only a client can start the next stage. If this command ends before the job "
            "itself has started, `gpuhop resume` or `gpuhop wait` goes on"
        )
    return planned


def pull_image(planned: Sequence[PlannedStage], say: Say) -> None:
    backend, record, made = planned[-1].backend, planned[-1].record, planned[-1].plan
    if made.submission.settings.image and not backend.runs_pods:
        from ..remote.containers import images

        settings = made.submission.settings._asdict()
        if not backend.transport.call(images.is_pulled, record.folder, settings):
            say(f"pulling {settings['image']} on {record.target.name}, once")
            backend.transport.call(images.pull, record.folder, settings)


def submit(planned: Sequence[PlannedStage], force: bool) -> None:
    """As many as the target can chain. The rest wait for a client."""
    now, job_id = _at_once(planned), planned[-1].record.id
    for stage in planned[len(now) :]:
        stage.backend.transport.call(submissions.rewrite_draft, stage.record.folder, stage.plan.submission.to_json())
    after = None
    for stage in now:
        try:
            _submit_one(
                stage, stage.plan._replace(submission=stage.plan.submission._replace(after=after)), job_id, force
            )
        except GpuhopError as error:
            if after is None or isinstance(error, SubmissionUnconfirmed):
                raise
            raise PartlySubmitted(str(error)) from None
        after = stage.record.folder


def _at_once(planned: Sequence[PlannedStage]) -> Sequence[PlannedStage]:
    chains = Can.CHAINS in planned[0].backend.capabilities and planned[0].record.target == planned[-1].record.target
    return planned if chains else planned[:1]


def _plan_one(record: Record, job: Job, submission: Submission) -> PlannedStage:
    backend, settings = backends.connect(record.target), submission.settings
    if backend.runs_pods or not settings.image:
        if settings.mounts and not backend.runs_pods:
            raise GpuhopError("--mount needs --image. Without one, the job sees the target's folders as they are")
        made = backend.plan(record, job, submission)
        return PlannedStage(record, job, made.with_settings(pod_image=made.container))
    from ..remote.containers import images

    found = backend.transport.call(images.resolve, record.folder, job._asdict(), settings._asdict())
    made = backend.plan(record, job, submission._replace(settings=known_fields(Settings, found["settings"])))
    return PlannedStage(record, job, made._replace(container=found["command"], advice=found["advice"] + made.advice))


def _submit_one(stage: PlannedStage, made: Plan, job_id: str, force: bool) -> None:
    secrets, token = read_secrets(made.submission.settings), os.urandom(8).hex()
    try:
        doubt = stage.backend.submit(stage.record, made, secrets, force, token)
    except Unreachable:
        try:  # The token makes this a no-op if the first request arrived.
            doubt = stage.backend.submit(stage.record, made, secrets, force, token)
        except Unreachable as error:
            raise SubmissionUnconfirmed(job_id, error) from None
    if doubt:
        raise SubmissionUnconfirmed(job_id, doubt)
