"""Plan, submit, ask and cancel."""

import functools
from collections.abc import Mapping, Sequence

from ..model.capabilities import Can
from ..model.status import Record, Status
from ..model.target import Target
from ..remote.jobdir import paths
from ..remote.jobdir.spec import Job, Settings, Submission
from ..remote.schedulers.slurm import commands, script, states
from ..remote.system import formatting
from ..remote.system.files import Json
from . import state
from .base import Backend, HealthCheck, Pacer, Plan, sharing_advice


class SlurmBackend(Backend):
    capabilities = frozenset(
        {Can.SHARDS, Can.RESOURCES, Can.REQUEUE, Can.NODES, Can.RANKS, Can.MOUNTS, Can.SLURM, Can.CHAINS}
    )
    tested_on = "the real thing"
    late_file_seconds = 10.0

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._config = target.settings
        self._queue: Json | None = None
        self._pacer = Pacer()

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        directives, settings = script.request(job, submission.settings, self._config)
        python = self.transport.python()
        number = submission.number
        scripts = [
            (
                shard,
                script.render(
                    directives, paths.unique_name(job.id, number, shard), record.folder, number, shard, python
                ),
            )
            for shard in submission.shards or range(job.shards)
        ]
        advice = sharing_advice(settings.per_gpu or settings.ranks_per_gpu or 1, settings.mps)
        if settings.slots and not settings.cpus:
            advice.append(f"--slots {settings.slots} does not ask Slurm for CPUs. Add --cpus, or they may share one")
        gpus = "" if settings.gpus is None else f" with {formatting.count(settings.gpus, 'GPU')}"
        description = (
            f"{formatting.count(len(scripts), 'Slurm job')} of {formatting.count(settings.nodes or 1, 'node')}{gpus}"
        )
        return Plan(submission._replace(settings=settings), description, advice, scripts)

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> str | None:
        self._queue = None
        submission = plan.submission.to_json()
        return self.transport.call(commands.submit, record.folder, submission, list(plan.scripts), dict(secrets), token)

    def status(self, records: Sequence[Record], patiently: bool = False) -> list[Status]:
        folders = [record.folder for record in records]
        may_reuse = patiently and self._queue is not None and not self._pacer.is_due
        found = self.transport.call(commands.status, folders, self._queue if may_reuse else None)
        if self._pacer.is_news(state.milestones(found["surveys"])) and may_reuse:
            return self.status(records)
        if not may_reuse:
            self._queue = found["queue"]
            self._pacer.asked()
        return [
            self._judge(r, facts, found["queue"]["error"]) for r, facts in zip(records, found["surveys"], strict=True)
        ]

    def cancel(self, status: Status, grace: float) -> None:
        self._pacer.hurry()
        self.transport.call(commands.cancel, status.record.folder, grace)

    def health_checks(self) -> list[HealthCheck]:
        from ..remote.host import discovery

        def accepted() -> str:
            job = Job("check", "check", "run", 0.0, 1, {}, ".")
            record = Record(job.id, job.name, job.kind, 0.0, 1, self.transport.root(), self.target)
            # Some sites refuse a job that has no time limit.
            has_limit = any(word.startswith(("-t", "--time")) for word in self._config.get("sbatch_args", []))
            plan = self.plan(record, job, Submission(1, Settings(time=None if has_limit else 60)))
            return self.transport.call(discovery.check_request, plan.scripts[0][1])

        return [
            HealthCheck(
                "Slurm", accepted, "Check that Slurm is up; then `partition`, `account`, `qos` and `gpu_request`"
            )
        ]

    @staticmethod
    def _judge(record: Record, facts: Json, outage: str | None) -> Status:
        status = state.combine(
            record, facts, functools.partial(states.judge, is_run=record.kind == "run", outage=outage)
        )
        return status._replace(is_elsewhere=False, is_final=status.is_final and not outage)
