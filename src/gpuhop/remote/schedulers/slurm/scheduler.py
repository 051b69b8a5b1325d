"""This is Slurm as a `Scheduler`. The modules that only one command needs are imported when it runs."""

import os
import re
from typing import TYPE_CHECKING, Dict, List, Mapping, Optional, Sequence, Tuple

from ...jobdir import paths
from ...jobdir.spec import Job, Settings
from ...system import login
from ...system.errors import GpuhopError, Unconfirmed
from ..base import Allocation, Config, NativeState, Phase, Scheduler, ScriptHeader
from ..site import Defaults, Refusal, Site
from . import states
from .commands import CONFIGS, Commands

if TYPE_CHECKING:
    from ...gpus.capacity import Capacity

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

    def __init__(self, config: Config) -> None:
        self._commands = Commands(config)

    def for_target(self, config: Config) -> Scheduler:
        return Slurm(config)

    @property
    def runner_flag(self) -> str:
        return "--slurm"  # The first release's runner, which `resume` may start, knows only this.

    def fit(self, job: Job, settings: Settings, config: Config) -> Settings:
        from .script import request

        _, fitted = request(job, settings, config)
        return fitted

    def script(self, job: Job, settings: Settings, config: Config, header: ScriptHeader) -> str:
        from .script import render

        return render(job, settings, config, header)

    def cpus_per_node(self, job: Job, settings: Settings, config: Config, defaults: Defaults) -> Optional[int]:
        from .cpus import per_node
        from .script import request

        directives, fitted = request(job, settings, config)
        return per_node(directives, fitted, config, defaults.cpus)

    def submit(self, script: str, after: Optional[str]) -> str:
        return self.submit_after_all(script, [after] if after else [])

    def submit_after_all(self, script: str, after: Sequence[str]) -> str:
        from .dependency import flags

        done = self._commands.sbatch(script, "--parsable", *flags(script, after, self._commands))
        ids: List[str] = re.findall(_SUBMITTED, done.out)
        if ids and not done.code:
            return ids[-1]
        if done.code <= 0 or re.search(_NO_ANSWER, done.output):
            raise Unconfirmed(done.output)
        raise GpuhopError(f"Slurm refused the job:\n{done.err.strip() or done.output}{_advice(done.output, script)}")

    def query(self) -> Dict[str, NativeState]:
        done = self._commands.run(["squeue", "-h", "-a", "-t", "all", "-u", login.user(), "-o", "%i|%T|%r|%j"])
        if done.code:
            raise GpuhopError(done.output)
        return states.parse_rows(done.out)

    def history(self, ids: Sequence[str]) -> Dict[str, NativeState]:
        arrays = dict.fromkeys(map(paths.array_name, ids))  # All their elements would be too long for one argument.
        done = self._commands.run(
            ["sacct", "-n", "-P", "-X", "-j", ",".join(arrays), "-o", "JobID,State,ExitCode,JobName"]
        )
        # Accounting can lag, or miss an ending, and squeue has just said that these jobs are not live.
        return {name: job for name, job in states.parse_rows(done.out).items() if job.phase is Phase.ENDED}

    def cancel(self, ids: Sequence[str]) -> None:
        done = self._commands.run(["scancel", *ids])
        if done.code and not re.search("already complet|Invalid job id", done.output):
            raise GpuhopError(f"scancel failed: {done.output}")

    def request_stop(self, ids: Sequence[str]) -> None:
        self._commands.run(["scancel", "--batch", "--signal=USR2", *ids])

    def allocation(self, environ: Mapping[str, str]) -> Optional[Allocation]:
        if not environ.get("SLURM_JOB_ID"):
            return None
        from .allocation import SlurmAllocation

        return SlurmAllocation(environ)

    def state_in_log(self, log: str) -> Optional[str]:
        return states.state_in_log(log)

    def may_requeue(self, state: str, script: str) -> bool:
        # Slurm can show these for a moment before it requeues the job.
        return state in ("PREEMPTED", "NODE_FAIL") and "#SBATCH --no-requeue\n" not in script

    def exec_command(self, job_id: str, node: Optional[str]) -> Tuple[List[str], Dict[str, str]]:
        """Return a step of the job itself, which needs no SSH to the node."""
        if "_" in job_id:  # srun knows an array's element only by its own number.
            job_id = self._commands.run(["squeue", "-h", "-j", job_id, "-o", "%A"]).out.strip() or job_id
        argv = ["srun", f"--jobid={job_id}", "--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--chdir=/"]
        if node:
            argv.append(f"--nodelist={node}")
        return [*argv, "--cpu-bind=none"], self._commands.without_leaks(login.environment())

    def is_login_node(self) -> bool:
        configs = (os.environ.get("SLURM_CONF", ""), *CONFIGS)
        return not os.environ.get("SLURM_JOB_ID") and any(map(os.path.exists, configs))

    def check_request(self, job: Job, settings: Settings, config: Config, header: ScriptHeader) -> Optional[Refusal]:
        """Try the job, and then with a time limit or an account. Sites word their refusals as they like."""
        from .discovery import accounts

        def refusal(time: Optional[float], account: Optional[str]) -> Optional[str]:
            script = self.script(job, settings._replace(time=time, account=account), config, header)
            done = self._commands.sbatch(script, "--test-only")
            return (done.err.strip() or done.output) if done.code else None

        words = refusal(settings.time, settings.account)
        if words is None:
            return None
        if "invalid partition" in words.lower():
            return Refusal(words, partitions=self._commands.run(["sinfo", "-h", "-o", "%R"]).out.split())
        script = self.script(job, settings, config, header)
        times = [settings.time] if "#SBATCH --time=" in script else [None, 60.0]
        if len(times) > 1 and refusal(60.0, settings.account) is None:
            return Refusal(words, needs_time=True)
        if re.search(_NO_ANSWER, words) or any(
            flag.startswith(("-A", "--acc")) for flag in config.get("sbatch_args", [])
        ):
            return Refusal(words)
        own = accounts(self._commands)
        for time in times:
            accepted = [account for account in own if refusal(time, account) is None]
            if accepted:
                return Refusal(words, time != settings.time, accepted)
        return Refusal(words)

    def describe_site(self) -> Site:
        from .discovery import describe_site

        return describe_site(self._commands)

    def defaults(self) -> Defaults:
        from .discovery import partition_defaults

        settings = self._commands.settings_from_login()
        clusters = settings.get("cluster", "")
        if "," in clusters or clusters == "all":
            return Defaults(obstacle=f"SLURM_CLUSTERS is {clusters}. Set the target's `cluster` to one of them")
        return partition_defaults(Commands(settings))._replace(settings=settings)

    def architectures(self, config: Config) -> List[str]:
        from .discovery import node_architectures

        return node_architectures(self._commands, config.get("partition"))

    def capacity(self) -> "Capacity":
        from .capacity import cluster_capacity

        return cluster_capacity(self._commands)


def _advice(refusal: str, script: str) -> str:
    """Return a line with the option that a refused job lacks, or "" if Slurm's words name none."""
    if re.search(r"(?i)time ?limit|walltime|--time", refusal) and "#SBATCH --time=" not in script:
        return "\nAdd a time limit, such as -t 1h"
    if re.search(r"(?i)account", refusal) and "#SBATCH --account=" not in script:
        return "\nAdd --account. `gpuhop target check` lists the accounts that you may use"
    return ""


SCHEDULER = Slurm({})
