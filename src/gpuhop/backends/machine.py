"""This backend runs jobs on a machine with no scheduler, here or over SSH. The runner itself waits for free GPUs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..model.status import Record, Status
from ..remote.jobdir import shard_state
from ..remote.jobdir.shard_state import JobState, Liveness
from ..remote.jobdir.spec import Job, Submission
from . import kinds, state
from .base import Backend, HealthCheck, Plan, sharing_advice

if TYPE_CHECKING:
    from ..remote.gpus.capacity import Capacity


class MachineBackend(Backend):
    """A `MachineBackend` starts the runner directly on a local or SSH target."""

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        from ..remote.host import machine

        settings = submission.settings
        fit = self.transport.call(
            machine.fit, settings, job.kind == "sweep", job.expected_tasks, list(kinds.by_scheduler())
        )
        return Plan(submission, fit.description, sharing_advice(fit.tasks_per_gpu, settings.mps))

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> None:
        from ..remote.host import machine

        python, schedulers = self.transport.python(), list(kinds.by_scheduler())
        self.store(record).call(machine.start, plan.submission, python, dict(secrets), force, token, schedulers)

    def status(self, records: Sequence[Record], is_polling: bool = False) -> list[Status]:
        jobs = self.transport.call(shard_state.job_states, [record.folder for record in records])
        return [_status(record, job) for record, job in zip(records, jobs, strict=True)]

    def cancel(self, status: Status, grace: float) -> None:
        from ..remote.host import machine

        self.store(status.record).call(machine.cancel, status.submission)

    def capacity(self) -> "Capacity":
        from ..remote.host import free_gpus

        return self.transport.call(free_gpus.machine_capacity)

    def health_checks(self) -> list[HealthCheck]:
        from ..remote.host import discovery

        return [HealthCheck("GPUs", lambda: self.transport.call(discovery.describe_gpus))]


def _status(record: Record, job: JobState) -> Status:
    status = state.combine(record, job, [state.of_plain_runner(shard) for shard in job.shards])
    is_elsewhere = any(shard.runner is Liveness.OTHER_HOST for shard in job.shards)
    return status._replace(is_elsewhere=True) if is_elsewhere else status
