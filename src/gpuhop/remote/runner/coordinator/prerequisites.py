"""A start waits here, with no GPU, for the jobs that `--after` names and for the stage before it."""

import time
from typing import Callable, Optional

from ...jobdir import dependencies, shard_state, starts
from ...jobdir.dependencies import Dependency
from ...jobdir.result import Outcome
from ...jobdir.shard_state import Liveness
from ...jobdir.spec import Submission
from ...system.causes import Cause
from ...system.loop import Loop

_POLL_SECONDS = 0.2
_NFS_CACHE_SECONDS = 75.0
_SUCCEEDED = Outcome("succeeded", None)


class Prerequisites:
    """This polls the folders of other jobs. Where there is a scheduler, that has done the waiting."""

    def __init__(self, loop: Loop, start: starts.Start, submission: Submission, is_managed: bool) -> None:
        self._loop = loop
        self._folder = start.folder
        self._is_managed = is_managed
        self._stage = None if is_managed else submission.after
        self._awaited = [] if start.restarts else dependencies.of(submission)
        self._began = time.monotonic()

    def wait(self, on_change: Callable[[Outcome], bool]) -> None:
        """Report "queued" until the start may go on or must end, or until `on_change` returns False."""
        outcome = self._of_dependencies() or self._of_stage() or _SUCCEEDED
        if on_change(outcome) and outcome.state == "queued":
            self._loop.after(_POLL_SECONDS, lambda: self.wait(on_change))

    def _of_dependencies(self) -> Optional[Outcome]:
        for dependency in list(self._awaited):
            ending = self._ending(dependency)
            if ending and ending.state != "succeeded":
                return Outcome("cancelled", dependencies.failure_reason(dependency, ending), Cause.DEPENDENCY_FAILED)
            if ending:
                self._awaited.remove(dependency)
        return Outcome("queued", dependencies.waiting_reason(self._awaited)) if self._awaited else None

    def _ending(self, dependency: Dependency) -> Optional[Outcome]:
        """Return how a dependency has ended, or None if it has not."""
        job = shard_state.job_state(dependency.folder(self._folder))
        if self._is_managed and (job.error or job.submission > dependency.submission):
            return _SUCCEEDED  # It was removed or resumed after the scheduler had seen it succeed.
        if job.error:
            return Outcome("removed", None) if job.is_gone else None
        endings = [shard.own_ending for shard in job.shards]
        failures = [ending for ending in endings if ending and ending.state != "succeeded"]
        if failures or all(endings):
            return failures[0] if failures else _SUCCEEDED
        if self._is_managed:
            is_lost = time.monotonic() - self._began > _NFS_CACHE_SECONDS
        else:
            is_lost = job.shards[0].runner is Liveness.DEAD and not job.shards[0].has_missed_tasks
        return Outcome("lost", None) if is_lost else None

    def _of_stage(self) -> Optional[Outcome]:
        state = starts.outcome(self._stage) if self._stage else "succeeded"
        if state is None:
            return Outcome("queued", "waiting for the stage before it")
        return None if state == "succeeded" else Outcome("failed", "the stage before it did not succeed")
