"""A managed start is one that a scheduler or a pod service began, and may stop or begin again."""

import contextlib
import os
from typing import Callable, NamedTuple, Optional

from ..jobdir import paths, secrets
from ..jobdir.batch_script import has_own_allocation
from ..jobdir.journal import Ledger
from ..jobdir.result import Result
from ..jobdir.spec import Job, Settings
from ..jobdir.starts import Start
from ..system import formatting
from ..system.causes import Cause
from ..system.loop import Loop
from ..system.spawn import Launch, Spawner
from .base import Allocation

_MARGIN_SECONDS = 10.0  # To write the result and ask for the requeue.
_STEP_START_SECONDS = 5.0


class Limit(NamedTuple):
    """A limit says when the runner stops its tasks, and why."""

    seconds: float
    reason: str
    cause: Optional[Cause] = None


def time_limit(settings: Settings, seconds: Optional[float]) -> Optional[Limit]:
    """Return a limit of that many seconds, whose reason names the job's time limit; or None without seconds."""
    if not seconds:
        return None
    if settings.time:
        return Limit(seconds, f"reached its time limit of {formatting.duration(settings.time)}")
    return Limit(seconds, "reached its time limit")


class ManagedStart:
    """The coordinator calls these methods where a managed start differs from one on a plain machine."""

    attach_by_port = False  # Whether a client can attach only through a TCP port.

    def __init__(self, start: Start, settings: Settings, service: str) -> None:
        self._start = start
        self._settings = settings
        self.service = service

    @property
    def is_over_its_requeues(self) -> bool:
        return self._start.restarts > self._settings.max_requeues

    def begin(self, ledger: Ledger) -> None:
        """Prepare the start, before any task is chosen."""

    def limit(self) -> Optional[Limit]:
        return time_limit(self._settings, self._settings.time)

    def watch_for_preemption(self, loop: Loop, preempted: Callable[[], None]) -> None:
        """Have `preempted` called on a preemption that does not come as TERM."""

    def conclude(self, result: Result, was_interrupted: bool) -> Result:
        """Return the result with the decision on a requeue."""
        if not (self._settings.requeue and result.state in ("timeout", "preempted")):
            return result
        if self._start.restarts < self._settings.max_requeues:
            return result._replace(requeue=True)
        return result._replace(reason=f"{result.reason}, and it has used up --max-requeues")

    def may_start_again(self, result: Result) -> bool:
        """Tell whether this start's end may not be the end of its shard."""
        return result.requeue

    def billed_seconds(self, rate: float) -> float:
        """Return for how long the machine has been paid so far, at that many dollars an hour."""
        return 0.0

    def leave(self, result: Result) -> int:
        """Make the scheduler's record agree with the result, and return the runner's exit code."""
        return 0 if result.state == "succeeded" else result.exit_code or 1


class BatchStart(ManagedStart):
    """In this start, the runner is the script of a batch job."""

    def __init__(self, start: Start, job: Job, settings: Settings, service: str, allocation: Allocation) -> None:
        super().__init__(start, settings, service)
        self._allocation = allocation
        self._may_requeue_itself = has_own_allocation(job) and not settings.requeue
        self._log = f"{start.folder}/{paths.scheduler_log(start.submission, start.shard, allocation.element)}"
        self._log_offset = os.path.getsize(self._log) if os.path.exists(self._log) else 0

    @property
    def is_over_its_requeues(self) -> bool:
        return super().is_over_its_requeues and not self._may_requeue_itself

    def begin(self, ledger: Ledger) -> None:
        if self._settings.secrets:
            secrets.load(self._start.folder, self._start.submission, self._start.shard)

    def limit(self) -> Optional[Limit]:
        """Return a limit that leaves time to save before a requeue. A scheduler keeps its own only to the minute."""
        settings = self._settings
        left = (self._allocation.seconds_left() or settings.time) if settings.requeue else None
        if left is None:
            return super().limit()
        return time_limit(settings, min(max(left - settings.grace - _MARGIN_SECONDS, left / 2), settings.time or left))

    def watch_for_preemption(self, loop: Loop, preempted: Callable[[], None]) -> None:
        """Start an idle step, so that a job which has no other step hears of a grace time."""
        allocation = self._allocation
        if not allocation.announces_preemption_to_steps():
            return

        def check() -> None:
            if allocation.is_preempted():
                preempted()

        idle, _never_written = os.pipe()
        argv, env = [*allocation.launch_prefix(allocation.node), "cat"], allocation.launch_environment(os.environ)
        with open(os.devnull, "wb") as null, contextlib.suppress(OSError):
            loop.on_exit(Spawner().start(Launch(argv, env, "/", null.fileno(), input_fd=idle)), lambda code: check())
        os.close(idle)
        loop.after(_STEP_START_SECONDS, check)  # A step that is still starting misses the signal.

    def conclude(self, result: Result, was_interrupted: bool) -> Result:
        if self._may_requeue_itself and result.state != "succeeded" and self._allocation.is_requeued():
            return Result("preempted", f"{self.service} has requeued it", None, requeue=True)
        if was_interrupted and result.state in ("preempted", "failed"):
            outcome = self._allocation.stop_outcome(self._new_log_lines())
            if outcome:
                result = Result(outcome.state, outcome.reason, None, outcome.cause)
        # Slurm does not requeue a preempted job that ends by itself within the site's grace time, so we ask.
        result = super().conclude(result, was_interrupted)
        may_return = self._settings.requeue and self._start.restarts < self._settings.max_requeues
        may_return = may_return or self._may_requeue_itself
        # After a node's failure the scheduler may requeue the job unasked, and then it needs its secrets.
        if not (result.requeue or (may_return and was_interrupted and result.state == "failed")):
            secrets.remove(self._start.folder, self._start.submission, self._start.shard)
        return result

    def may_start_again(self, result: Result) -> bool:
        return result.requeue or (result.state != "succeeded" and self._allocation.is_requeued())

    def leave(self, result: Result) -> int:
        if result.requeue and not self._may_requeue_itself:
            self._allocation.requeue()
        elif result.state == "cancelled":
            self._allocation.cancel()
        return super().leave(result)

    def _new_log_lines(self) -> str:
        with contextlib.suppress(OSError), open(self._log, "rb") as log:
            log.seek(self._log_offset)
            return os.fsdecode(log.read())
        return ""
