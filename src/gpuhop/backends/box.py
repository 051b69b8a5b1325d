"""A machine with no scheduler: the runner itself waits for free GPUs."""

from collections.abc import Mapping, Sequence

from ..formats.request import Job, Submission
from ..host import box, survey
from ..model.status import Record, Status
from ..model.target import Target
from ..transport import Transport
from . import verdict
from .base import Plan


class BoxBackend:
    def __init__(self, target: Target, transport: Transport) -> None:
        self._target = target
        self.transport = transport

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        fitted = self.transport.call(box.preflight, submission.settings._asdict(), job.kind == "sweep")
        return Plan(submission, fitted["layout"], fitted["advice"])

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool) -> None:
        python = self._target.settings.get("python")
        self.transport.call(box.start, record.folder, plan.submission.to_json(), python, dict(secrets), force)

    def status(self, records: Sequence[Record]) -> list[Status]:
        surveys = self.transport.call(survey.survey, [record.folder for record in records])
        return [verdict.combine(r, facts, verdict.of_runner) for r, facts in zip(records, surveys, strict=True)]

    def cancel(self, status: Status, grace: float) -> None:
        self.transport.call(box.cancel, status.record.folder, status.submission, grace)
