"""This is Slurm as a `Scheduler`. The modules that only one command needs are imported when it runs."""

import os
import re
from typing import TYPE_CHECKING, Dict, List, Mapping, Optional, Sequence, Tuple

from ...jobdir.spec import Job, Settings
from ...system import login
from ...system.errors import GpuhopError, Unconfirmed
from ..base import Allocation, Config, NativeState, Phase, Scheduler, ScriptHeader
from . import commands, states

if TYPE_CHECKING:
    from ...gpus.capacity import Capacity
    from ..site import Site

_SUBMITTED = r"(?m)^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$"
_NO_ANSWER = r"(?i)timed out|timeout|send/recv|Zero Bytes|receive failure|Connection reset|gave no answer"


class Slurm(Scheduler):
    name = "slurm"
    title = "Slurm"
    submit_command = "sbatch"
    script_suffix = "sbatch"
    settings_to_check = "`partition`, `account`, `qos` and `gpu_request`"
    success_state = "COMPLETED"
    failures = states.FAILURES

    @property
    def runner_flag(self) -> str:
        return "--slurm"  # The first release's runner, which `resume` may start, knows only this.

    def fit(self, job: Job, settings: Settings, config: Config) -> Settings:
        from .script import request

        _, fitted = request(job, settings, config)
        return fitted

    def script(self, job: Job, settings: Settings, config: Config, header: ScriptHeader) -> str:
        from .script import render, request

        directives, _ = request(job, settings, config)
        return render(directives, header)

    def submit(self, script: str, after: Optional[str]) -> str:
        dependency = [f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"] if after else []
        done = commands.sbatch(script, "--parsable", *dependency)
        ids: List[str] = re.findall(_SUBMITTED, done.out)
        if ids and not done.code:
            return ids[-1]
        if done.code <= 0 or re.search(_NO_ANSWER, done.output):
            raise Unconfirmed(done.output)
        raise GpuhopError(f"Slurm refused the job:\n{done.err.strip() or done.output}")

    def query(self) -> Dict[str, NativeState]:
        done = commands.run(["squeue", "-h", "-a", "-t", "all", "-u", login.user(), "-o", "%i|%T|%r|%j"])
        if done.code:
            raise GpuhopError(done.output)
        return states.parse_rows(done.out)

    def history(self, ids: Sequence[str]) -> Dict[str, NativeState]:
        done = commands.run(["sacct", "-n", "-P", "-X", "-j", ",".join(ids), "-o", "JobID,State,ExitCode,JobName"])
        # Accounting can lag, or miss an ending, and squeue has just said that these jobs are not live.
        return {name: job for name, job in states.parse_rows(done.out).items() if job.phase is Phase.ENDED}

    def cancel(self, ids: Sequence[str]) -> None:
        done = commands.run(["scancel", *ids])
        if done.code and not re.search("already complet|Invalid job id", done.output):
            raise GpuhopError(f"scancel failed: {done.output}")

    def request_stop(self, ids: Sequence[str]) -> None:
        commands.run(["scancel", "--batch", "--signal=USR2", *ids])

    def allocation(self, environ: Mapping[str, str]) -> Optional[Allocation]:
        if not environ.get("SLURM_JOB_ID"):
            return None
        from .allocation import SlurmAllocation

        return SlurmAllocation(environ)

    def state_in_log(self, log: str) -> Optional[str]:
        return states.state_in_log(log)

    def may_requeue(self, state: str, script: str) -> bool:
        # Slurm can show these for a moment before it requeues the job.
        return state in ("PREEMPTED", "NODE_FAIL") and "#SBATCH --requeue\n" in script

    def exec_command(self, job_id: str, node: Optional[str]) -> Tuple[List[str], Dict[str, str]]:
        """Return a step of the job itself, which needs no SSH to the node."""
        argv = ["srun", f"--jobid={job_id}", "--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--chdir=/"]
        if node:
            argv.append(f"--nodelist={node}")
        return [*argv, "--cpu-bind=none"], commands.without_leaks(login.environment())

    def is_login_node(self) -> bool:
        configs = (os.environ.get("SLURM_CONF", ""), *commands.CONFIGS)
        return not os.environ.get("SLURM_JOB_ID") and any(map(os.path.exists, configs))

    def check_request(self, job: Job, config: Config, header: ScriptHeader) -> str:
        # Some sites refuse a job that has no time limit.
        has_limit = any(flag.startswith(("-t", "--time")) for flag in config.get("sbatch_args", []))
        script = self.script(job, Settings(time=None if has_limit else 60), config, header)
        done = commands.sbatch(script, "--test-only")
        if done.code:
            raise GpuhopError(done.err.strip() or done.output)
        return "a job with the target's settings would be accepted"

    def describe_site(self) -> "Site":
        from .discovery import describe_site

        return describe_site()

    def architectures(self, config: Config) -> List[str]:
        from .discovery import node_architectures

        return node_architectures(config.get("partition"))

    def capacity(self) -> "Capacity":
        from .capacity import cluster_capacity

        return cluster_capacity()


SCHEDULER = Slurm()
