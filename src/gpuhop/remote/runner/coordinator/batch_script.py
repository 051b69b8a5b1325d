"""These are the coordinator's duties for a batch script: its elements' variables, its %N, and signals for it."""

import functools
import signal
from typing import Dict, List, Optional

from ...batch_script import emulation, request, values
from ...jobdir.batch_script import array_indices, has_own_allocation
from ...jobdir.spec import Job, Settings
from ...jobdir.starts import Start
from ...schedulers.base import WARNING_SIGNAL
from ...system.loop import Loop
from .. import messages
from .agent_handle import AgentHandle

# What `scancel --batch --signal` may send. TERM stops the job, as for any other.
_FORWARDED = ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT", "SIGQUIT", "SIGALRM", "SIGXCPU")


class Elements:
    """This knows what differs among the tasks of a script's job. A script that is no array has one."""

    def __init__(self, start: Start, job: Job, settings: Settings) -> None:
        self._indices = array_indices(job)
        self._first_id = None if has_own_allocation(job) else emulation.first_job_id(job.id, start.submission)
        array = request.value(settings.directives or {}, "array", values.array)
        # These describe the whole array even if only a part is resumed, since scripts divide their data by them.
        self._shared = emulation.array_variables(array) if array else {}
        self.most_at_once: Optional[int] = None
        if array and array.limit and not has_own_allocation(job):
            self.most_at_once = len(range(start.shard, array.limit, job.shards))
        self.cores = request.of(settings.directives or {}).cpus

    def variables(self, task: int) -> Dict[str, str]:
        found = dict(self._shared)
        if self._indices:
            found["SLURM_ARRAY_TASK_ID"] = str(self._indices[task])
        if self._first_id:
            found.update(dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), str(self._first_id + task)))
        if self._first_id and self._indices:
            found["SLURM_ARRAY_JOB_ID"] = str(self._first_id)
        return found


def forward_signals(loop: Loop, agents: List[AgentHandle]) -> None:
    """Pass signals on to the script, since Slurm takes the runner for it."""

    def forward(name: Optional[str]) -> None:
        for agent in agents:
            agent.send(messages.SignalScript(name))

    for name in _FORWARDED:
        loop.on_signal(signal.Signals[name], functools.partial(forward, name))
    loop.on_signal(signal.Signals[WARNING_SIGNAL], functools.partial(forward, None))
