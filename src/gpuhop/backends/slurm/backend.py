"""Plan, submit, ask and cancel."""

import functools
import time
from collections.abc import Mapping, Sequence
from typing import ClassVar

from ...formats import wording
from ...formats.files import Json
from ...formats.request import Job, Submission
from ...host import slurm
from ...model.options import SCHEDULER
from ...model.status import Record, Status
from ...model.target import Target
from ...transport import Transport
from .. import verdict
from ..base import Plan, sharing_advice
from . import script, states

_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0


class SlurmBackend:
    capabilities: ClassVar[frozenset[str]] = frozenset({SCHEDULER})

    def __init__(self, target: Target, transport: Transport) -> None:
        self._site = target.settings
        self.transport = transport
        self._queue: Json | None = None
        self._ask_at = 0.0
        self._pause = _FIRST_PAUSE_SECONDS
        self._milestones: object = None

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        directives, settings = script.request(job, submission.settings, self._site)
        python = self.transport.python()
        number = submission.number
        scripts = [
            (
                shard,
                script.render(directives, slurm.job_name(job.id, number, shard), record.folder, number, shard, python),
            )
            for shard in submission.shards or range(job.shards)
        ]
        advice = sharing_advice(settings.per_gpu or settings.ranks_per_gpu or 1, settings.mps)
        if settings.slots and not settings.cpus:
            advice.append(f"--slots {settings.slots} does not ask Slurm for CPUs. Add --cpus, or they may share one")
        gpus = "" if settings.gpus is None else f" with {wording.count(settings.gpus, 'GPU')}"
        description = (
            f"{wording.count(len(scripts), 'Slurm job')} of {wording.count(settings.nodes or 1, 'node')}{gpus}"
        )
        return Plan(submission._replace(settings=settings), description, advice, scripts)

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> str | None:
        self._queue = None
        submission = plan.submission.to_json()
        return self.transport.call(slurm.submit, record.folder, submission, list(plan.scripts), dict(secrets), token)

    def status(self, records: Sequence[Record], patiently: bool = False) -> list[Status]:
        folders = [record.folder for record in records]
        may_reuse = patiently and self._queue is not None and time.monotonic() < self._ask_at
        found = self.transport.call(slurm.status, folders, self._queue if may_reuse else None)
        # A runner that starts or ends is news, and Slurm is asked at once.
        shards = [shard for facts in found["surveys"] for shard in facts.get("shards", [])]
        milestones = [(s["submission"], s["starts"], bool((s["summary"] or {}).get("ended"))) for s in shards]
        if milestones != self._milestones:
            self._milestones, self._pause = milestones, _FIRST_PAUSE_SECONDS
            if may_reuse:
                return self.status(records)
        if not may_reuse:
            self._queue, self._ask_at = found["queue"], time.monotonic() + self._pause
            self._pause = min(self._pause * 1.5, _LONGEST_PAUSE_SECONDS)
        return [
            self._judge(r, facts, found["queue"]["error"]) for r, facts in zip(records, found["surveys"], strict=True)
        ]

    def cancel(self, status: Status, grace: float) -> None:
        self._queue, self._pause = None, _FIRST_PAUSE_SECONDS
        self.transport.call(slurm.cancel, status.record.folder, grace)

    @staticmethod
    def _judge(record: Record, facts: Json, outage: str | None) -> Status:
        status = verdict.combine(
            record, facts, functools.partial(states.judge, is_run=record.kind == "run", outage=outage)
        )
        return status._replace(is_elsewhere=False, is_final=status.is_final and not outage)
