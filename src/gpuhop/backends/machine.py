"""A machine with no scheduler, here or over SSH: the runner itself waits for free GPUs."""

from collections.abc import Mapping, Sequence

from ..model.capabilities import Can
from ..model.status import Record, Status
from ..remote.host import machine
from ..remote.jobdir import shard_state
from ..remote.jobdir.spec import Job, Submission
from . import state
from .base import Backend, HealthCheck, Plan, sharing_advice


class MachineBackend(Backend):
    # Several nodes, and ranks, only inside an allocation.
    capabilities = frozenset({Can.NODES, Can.RANKS, Can.MOUNTS, Can.CHAINS})
    tested_on = "the real thing"

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        fitted = self.transport.call(machine.preflight, submission.settings._asdict(), job.kind == "sweep", job.total)
        return Plan(submission, fitted["layout"], sharing_advice(fitted["tasks_per_gpu"], submission.settings.mps))

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> str | None:
        python = self.transport.python()
        return self.transport.call(
            machine.start, record.folder, plan.submission.to_json(), python, dict(secrets), force, token
        )

    def status(self, records: Sequence[Record], patiently: bool = False) -> list[Status]:
        surveys = self.transport.call(shard_state.survey, [record.folder for record in records])
        return [state.combine(r, facts, state.of_runner) for r, facts in zip(records, surveys, strict=True)]

    def cancel(self, status: Status, grace: float) -> None:
        self.transport.call(machine.cancel, status.record.folder, status.submission)

    def health_checks(self) -> list[HealthCheck]:
        from ..remote.host import discovery

        return [HealthCheck("GPUs", lambda: self.transport.call(discovery.describe_gpus))]
