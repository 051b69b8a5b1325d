"""What the runner does only as the script of a Slurm job: keep its time, requeue it, and drop its secrets."""

import contextlib
import os
from typing import Callable, Optional

from ..formats import paths, slurm_log
from ..formats.request import Settings
from . import allocation
from .launcher import Launch, Spawner
from .loop import Loop
from .recorder import Result
from .starts import Start

_MARGIN_SECONDS = 10.0  # To write the result and ask for the requeue.


class Batch:
    def __init__(self, start: Start, settings: Settings) -> None:
        self._start = start
        self._settings = settings
        self._log = f"{start.folder}/{paths.scheduler_log(start.submission, start.shard)}"
        self._log_offset = os.path.getsize(self._log) if os.path.exists(self._log) else 0

    @property
    def is_over_its_requeues(self) -> bool:
        return self._start.restarts > self._settings.max_requeues

    def seconds_to_work(self) -> Optional[float]:
        """Slurm counts in whole minutes and checks now and then, so the limit is kept here as well."""
        if not self._settings.requeue:
            return self._settings.time
        left = allocation.seconds_left() or self._settings.time
        if left is None:
            return None
        return min(max(left - self._settings.grace - _MARGIN_SECONDS, left / 2), self._settings.time or left)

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
                result = Result(*slurm_log.MEANINGS[state], None)
        # Slurm does not requeue a preempted job that ends by itself within the site's grace time, so we ask.
        wants_more = self._settings.requeue and result.state in ("timeout", "preempted")
        may_return = self._settings.requeue and self._start.restarts < self._settings.max_requeues
        if wants_more and not may_return:
            result = result._replace(reason=f"{result.reason}, and it has used up --max-requeues")
        # After a node's failure Slurm may requeue the job unasked, and then it needs its secrets.
        if not (may_return and (wants_more or (was_interrupted and result.state == "failed"))):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._start.folder}/{paths.secrets(self._start.submission, self._start.shard)}")
        return result._replace(requeue=wants_more and may_return)

    def leave(self, result: Result) -> int:
        """Have Slurm's record agree with ours. Returns the exit code."""
        if result.requeue:
            allocation.act_on_own_job("scontrol", "requeue")
        elif result.state == "cancelled":
            allocation.act_on_own_job("scancel")
        return 0 if result.state == "succeeded" else result.exit_code or 1

    def _logged_ending(self) -> Optional[str]:
        with contextlib.suppress(OSError), open(self._log, "rb") as log:
            log.seek(self._log_offset)
            return slurm_log.ending(os.fsdecode(log.read()))
        return None
