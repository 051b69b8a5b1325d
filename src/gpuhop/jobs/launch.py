"""These functions hand planned stages to their backend, for a first submission and for a resume."""

import os
from collections.abc import Sequence

from ..backends.base import Plan
from ..model.log import log
from ..remote.jobdir import submissions
from ..remote.system.errors import GpuhopError, Unconfirmed
from ..transport import Unreachable
from . import notify
from .plan import PlannedStage, read_secrets, submitted_together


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


def pull_image(planned: Sequence[PlannedStage]) -> None:
    """Pull the job's image on the target, unless it is there or the service does that."""
    own = planned[-1]
    settings = own.plan.submission.settings
    if settings.image and not own.backend.kind.runs_pods:
        from ..remote.containers import images

        if not own.store.call(images.is_pulled, settings):
            log.info(f"pulling {settings.image} on {own.record.target.name}, once")
            own.store.call(images.pull, settings)


def launch(planned: Sequence[PlannedStage], force: bool) -> None:
    """Submit as many of the stages as the target can chain. The rest wait for a client."""
    now, job_id = submitted_together(planned), planned[-1].record.id
    for stage in planned[len(now) :]:
        stage.store.call(submissions.rewrite_pending, stage.plan.submission)
    after = None
    for stage in now:
        plan = stage.plan._replace(submission=stage.plan.submission._replace(after=after))
        try:
            _submit_to_backend(stage, plan, force)
        except (Unconfirmed, Unreachable) as error:
            raise SubmissionUnconfirmed(job_id, error) from None
        except GpuhopError as error:
            if after is None:
                raise
            raise PartlySubmitted(str(error)) from None
        after = stage.record.folder


def _submit_to_backend(stage: PlannedStage, plan: Plan, force: bool) -> None:
    """Submit one stage, and try once more if the connection is lost."""
    secrets, token = read_secrets(plan.submission.settings), os.urandom(8).hex()
    secrets.update(notify.as_secret(stage))
    try:
        stage.backend.submit(stage.record, plan, secrets, force, token)
    except Unreachable:  # The token makes this a no-op if the first request arrived.
        stage.backend.submit(stage.record, plan, secrets, force, token)
