"""A machine with no scheduler, here or over SSH: the runner itself waits for free GPUs."""

from collections.abc import Mapping, Sequence

from ..formats.request import Job, Submission
from ..host import box, survey
from ..model.capabilities import Can
from ..model.status import Record, Status
from . import verdict
from .base import Backend, Plan, Proof, sharing_advice


class BoxBackend(Backend):
    # Several nodes, and ranks, only inside an allocation.
    capabilities = frozenset({Can.NODES, Can.RANKS, Can.MOUNTS, Can.CHAINS})
    tested_on = "the real thing"

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        fitted = self.transport.call(box.preflight, submission.settings._asdict(), job.kind == "sweep", job.total)
        return Plan(submission, fitted["layout"], sharing_advice(fitted["tasks_per_gpu"], submission.settings.mps))

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> str | None:
        python = self.transport.python()
        return self.transport.call(
            box.start, record.folder, plan.submission.to_json(), python, dict(secrets), force, token
        )

    def status(self, records: Sequence[Record], patiently: bool = False) -> list[Status]:
        surveys = self.transport.call(survey.survey, [record.folder for record in records])
        return [verdict.combine(r, facts, verdict.of_runner) for r, facts in zip(records, surveys, strict=True)]

    def cancel(self, status: Status, grace: float) -> None:
        self.transport.call(box.cancel, status.record.folder, status.submission)

    def proofs(self) -> list[Proof]:
        from ..host import inspection

        return [Proof("GPUs", lambda: self.transport.call(inspection.describe_gpus))]
