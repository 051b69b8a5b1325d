"""This module shows a job's stages as they run."""

from ..model.log import log
from ..model.status import Status
from ..remote.jobdir import paths
from .handle import JobHandle
from .logs import LogCopier, LogStream, Write


class StageLogs:
    """`StageLogs` copies the output of each stage, and logs when one has passed."""

    def __init__(self, handle: JobHandle, write: Write | None) -> None:
        """Follow the stages of a job. Without `write`, only log that each has passed."""
        self._handle = handle
        self._write = write
        self._streams: dict[str, LogStream] = {}
        self._setups: dict[tuple[str, str], LogCopier] = {}
        self._passed: set[str] | None = None

    def update(self, status: Status) -> None:
        if self._passed is None:  # Stages that passed for an earlier submission are not reported again.
            self._passed = set(self._handle.stages) if status.submission > 1 and not status.stage else set()
        for stage in status.stages:
            name = stage.record.name
            if name in self._passed:
                continue
            if self._write and stage.starts:
                self._copy(self._handle.stages[name], stage, self._write)
            if stage.state == "succeeded":
                self._passed.add(name)
                detail = f": {stage.reason}" if stage.reason else ""
                log.info(f"the {name} stage has passed{detail}")

    def _copy(self, handle: JobHandle, stage: Status, write: Write) -> None:
        name, start = stage.record.name, stage.starts[-1]
        self._setups.setdefault((name, start), LogCopier(handle.store, paths.setup_log(start, 0), write)).copy()
        stream = self._streams.setdefault(name, LogStream(handle.store, write, prefixed=False))
        handle.progress.catch_up(stage, stream.on_event)
        stream.copy()
