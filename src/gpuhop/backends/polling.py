"""A client that follows a job reads its folder often, and asks the scheduler or the service ever less often."""

import time
from collections.abc import Iterable

from ..remote.jobdir.shard_state import JobState
from ..remote.system.backoff import Backoff


class PollSchedule:
    """A `PollSchedule` says when a scheduler may be asked again. The pause grows from 1 s to 60 s."""

    def __init__(self) -> None:
        self._backoff = Backoff(1.0, 60.0)
        self._next_at = 0.0
        self._progress: object = None

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_at

    def record_query(self) -> None:
        self._next_at = time.monotonic() + self._backoff.next_pause()

    def reset(self) -> None:
        self._backoff.reset()
        self._next_at = 0.0

    def reset_on_change(self, jobs: Iterable[JobState]) -> bool:
        """Reset the schedule if a runner has started or ended since the last call, and tell whether one has."""
        progress = [(shard.submission, shard.starts, bool(shard.result)) for job in jobs for shard in job.shards]
        has_changed = progress != self._progress
        self._progress = progress
        if has_changed:
            self.reset()
        return has_changed
