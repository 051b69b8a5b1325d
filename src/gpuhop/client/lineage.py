"""`--from`: go on from another job's outputs."""

from ..formats import paths
from ..formats.errors import GpuhopError
from ..formats.journal import SUCCEEDED
from ..model.options import Options
from ..model.target import POD_KINDS, Target
from . import records, sources
from .job import JobHandle


class Parent:
    def __init__(self, wanted: str) -> None:
        self._handle = JobHandle(records.find(wanted))
        self.id = self._handle.record.id
        self.target = self._handle.record.target
        status = self._handle.status()
        if not status.has_ended:
            raise GpuhopError(f"--from: job {self.id} is {status.state}, so its outputs may be half written")

    def adjust(self, target: Target, options: Options) -> Options:
        is_pod = target.kind in POD_KINDS or self.target.kind in POD_KINDS
        if target.settings.get("host") != self.target.settings.get("host") or (
            is_pod and target.name != self.target.name
        ):
            raise GpuhopError(f"--from: the outputs of job {self.id} are on {self.target.name}, not on {target.name}")
        job = self._handle.job
        if job.snapshot and options.get("in-place"):
            raise GpuhopError(f"--from: job {self.id} ran in a snapshot, so this one must too. Leave out --in-place")
        return (
            {**options, "snapshot": True, "task-dirs": job.task_dirs or options.get("task-dirs", False)}
            if job.snapshot
            else options
        )

    def source(self, kind: str, options: Options) -> sources.Source | None:
        """Its tasks, if no others are given."""
        job = self._handle.job
        if kind != job.kind or options.keys() & sources.OPTIONS or job.tasks.get("is_map"):
            return None
        rows = sources.scratch()
        rows.writelines(self._handle.folder.chunks(paths.TASKS))
        return sources.Source(job.tasks, job.total, rows, job.name)

    def done(self, total: int) -> list[list[int]]:
        ledger = self._handle.progress.ledger
        if total != ledger.total:
            raise GpuhopError(f"--unfinished: job {self.id} has {ledger.total:,} tasks, and this sweep has {total:,}")
        if ledger.counts()["succeeded"] == total:
            raise GpuhopError(f"--unfinished: every task of job {self.id} has succeeded")
        ranges: list[list[int]] = []
        for task in ledger.tasks_in(SUCCEEDED):
            if ranges and ranges[-1][1] == task - 1:
                ranges[-1][1] = task
            else:
                ranges.append([task, task])
        return ranges

    def hand_on(self, folder: str) -> None:
        from ..host import outputs

        self._handle.backend.transport.call(outputs.hand_on, self._handle.record.folder, folder)
