"""What the runner does only as the script of a Slurm job: keep its time, requeue it, and drop its secrets."""

import contextlib
import os
from typing import Callable, Optional

from ...jobdir import paths
from ...jobdir.journal import Ledger
from ...jobdir.spec import Settings
from ...jobdir.starts import Start
from ...runner.coordinator import placement
from ...runner.coordinator.recorder import Result
from ...system.loop import Loop
from ...system.spawn import Launch, Spawner
from ..base import Batch, Limit, time_limit
from . import allocation, job_log

_MARGIN_SECONDS = 10.0  # To write the result and ask for the requeue.


class SlurmBatch(Batch):
    service = "Slurm"

    def __init__(self, start: Start, settings: Settings) -> None:
        super().__init__(start, settings)
        self._log = f"{start.folder}/{paths.scheduler_log(start.submission, start.shard)}"
        self._log_offset = os.path.getsize(self._log) if os.path.exists(self._log) else 0

    def begin(self, ledger: Ledger) -> None:
        placement.load_secrets(self._start, self._settings)

    def limit(self) -> Optional[Limit]:
        """Slurm counts in whole minutes and checks now and then, so the limit is kept here as well."""
        settings = self._settings
        left = (allocation.seconds_left() or settings.time) if settings.requeue else None
        if left is None:
            return super().limit()
        return time_limit(settings, min(max(left - settings.grace - _MARGIN_SECONDS, left / 2), settings.time or left))

    def watch_for_preemption(self, loop: Loop, preempted: Callable[[], None]) -> None:
        """A grace time is announced only to steps. This idle one lets a job that has no other hear of it."""

        def ended(code: int) -> None:
            if allocation.is_preempted():
                preempted()

        idle, _never_written = os.pipe()
        argv = [*allocation.step([os.environ.get("SLURMD_NODENAME", "")]), "--mpi=none", "cat"]
        with open(os.devnull, "wb") as null, contextlib.suppress(OSError):
            env = allocation.step_environment(os.environ)
            loop.on_exit(Spawner().start(Launch(argv, env, "/", null.fileno(), input_fd=idle)), ended)
        os.close(idle)

    def conclude(self, result: Result, was_interrupted: bool) -> Result:
        """Decide on the requeue, with what Slurm says of why it stopped us."""
        if was_interrupted and result.state in ("preempted", "failed"):
            state = "PREEMPTED" if allocation.is_preempted() else self._logged_ending()
            if state in ("TIMEOUT", "PREEMPTED", "CANCELLED"):
                result = Result(*job_log.MEANINGS[state], None)
        # Slurm does not requeue a preempted job that ends by itself within the site's grace time, so we ask.
        result = super().conclude(result, was_interrupted)
        may_return = self._settings.requeue and self._start.restarts < self._settings.max_requeues
        # After a node's failure Slurm may requeue the job unasked, and then it needs its secrets.
        if not (result.requeue or (may_return and was_interrupted and result.state == "failed")):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._start.folder}/{paths.secrets(self._start.submission, self._start.shard)}")
        return result

    def leave(self, result: Result) -> int:
        if result.requeue:
            allocation.act_on_own_job("scontrol", "requeue")
        elif result.state == "cancelled":
            allocation.act_on_own_job("scancel")
        return super().leave(result)

    def _logged_ending(self) -> Optional[str]:
        with contextlib.suppress(OSError), open(self._log, "rb") as log:
            log.seek(self._log_offset)
            return job_log.ending(os.fsdecode(log.read()))
        return None
