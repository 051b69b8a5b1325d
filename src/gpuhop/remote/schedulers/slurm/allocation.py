"""This is the Slurm allocation that a runner is in: its nodes, its steps and its time."""

import contextlib
import os
import re
import signal
from typing import Dict, List, Mapping, Optional, Sequence

from ...jobdir.result import Outcome
from ...system.commands import run_command, which
from ...system.errors import GpuhopError
from ...system.hostlist import expand
from ..base import Allocation
from . import states

_TIMEOUT_SECONDS = 60.0
_QUERY_SECONDS = 10.0
# What would make a step smaller than the job, or lay it out for another.
_STEP_SHAPING = re.compile(
    r"SLURM_(NTASKS|NPROCS|NNODES|CPUS_PER_TASK|TRES_(PER_TASK|BIND)|GPUS_PER_TASK|GPUS$|[CG]PU_BIND|MEM_BIND"
    r"|DISTRIBUTION|LABELIO|UNBUFFEREDIO|EXACT|STD(IN|OUT|ERR)MODE|PTY_|EXPORT_ENV|CLUSTERS$)|SRUN_"
)


class SlurmAllocation(Allocation):
    scheduler = "slurm"
    node_variable = "SLURMD_NODENAME"

    def __init__(self, environ: Mapping[str, str], step_flags: Sequence[str] = ()) -> None:
        self._environ = environ
        self._step_flags = step_flags
        self._gpus_by_node: Optional[Dict[str, int]] = None
        self.id = environ["SLURM_JOB_ID"]
        self.node = environ.get(self.node_variable, "")
        # One element of an array has the array's own id, by which a command would reach all of them.
        self.full_id = self.id
        if environ.get("SLURM_ARRAY_TASK_ID", "").isdigit() and "SLURM_ARRAY_JOB_ID" in environ:
            self.element = int(environ["SLURM_ARRAY_TASK_ID"])
            self.full_id = f"{environ['SLURM_ARRAY_JOB_ID']}_{self.element}"

    def nodes(self) -> List[str]:
        done = run_command(
            ["scontrol", "show", "hostnames", self._environ["SLURM_JOB_NODELIST"]],
            _TIMEOUT_SECONDS,
            env=_for_own_cluster(),
        )
        if done.code or not done.out.split():
            raise GpuhopError(f"cannot list the job's nodes. scontrol says: {done.output}")
        return done.out.split()

    def size(self) -> int:
        """Return the number of nodes, or 0 in a gpuhop task or in one of a step's tasks, which has only a share."""
        is_share = "GPUHOP_JOB" in self._environ or self._environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
        nodes = self._environ.get("SLURM_JOB_NUM_NODES", "")
        return int(nodes) if nodes.isdigit() and not is_share and which("srun") else 0

    def launch_prefix(self, node: str) -> List[str]:
        return [*self._step([node], 1), "--mpi=none"]

    def step_prefix(self, nodes: List[str]) -> List[str]:
        # A node that cannot start its command, as when an image fails there, would otherwise be awaited for ever.
        return [*self._step(nodes, 1), "--mpi=none", "--kill-on-bad-exit=1", "--wait=0"]

    def rank_prefix(self, nodes: List[str], per_node: int) -> List[str]:
        return [*self._step(nodes, per_node), "--kill-on-bad-exit=1", "--distribution=block"]

    def with_step_flags(self, flags: Sequence[str]) -> Allocation:
        return SlurmAllocation(self._environ, flags)

    def is_for_launcher(self, variable: str) -> bool:
        return variable.startswith(("SLURM_MPI_", "SLURM_NETWORK", "SLURM_PMI", "PMIX_", "PMI_"))

    def launch_environment(self, environ: Mapping[str, str]) -> Dict[str, str]:
        return {name: value for name, value in environ.items() if not _STEP_SHAPING.match(name)}

    def member_variables(self, number: int, nodes: List[str]) -> Dict[str, str]:
        # The step sets these too, but Docker and Podman pass on only what they are given.
        place, size = str(number), str(len(nodes))
        variables = {"SLURM_NODEID": place, "SLURM_PROCID": place, "SLURM_NNODES": size, "SLURM_NTASKS": size}
        return dict(variables, SLURM_LOCALID="0", SLURM_STEP_NODELIST=",".join(nodes))

    def seconds_left(self) -> Optional[float]:
        left = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", self._own_field("TimeLeft"))
        if not left:
            return None
        return sum(int(part or 0) * unit for part, unit in zip(left.groups(), (86400, 3600, 60, 1)))

    def announces_preemption_to_steps(self) -> bool:
        return True

    def is_preempted(self) -> bool:
        # Within a site's grace time, Slurm signals a job's steps and logs nothing of why.
        return self._own_field("PreemptTime")[:1].isdigit()

    def is_ending(self) -> bool:
        return self._own_field("State") in ("COMPLETING", "PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT")

    def is_requeued(self) -> bool:
        restarts = self._own_field("RestartCnt")
        return restarts.isdigit() and int(restarts) > int(self._environ.get("SLURM_RESTART_COUNT", "0"))

    def signal_steps(self, name: str) -> None:
        with contextlib.suppress(GpuhopError, OSError):  # The steps may have just ended.
            self._act_on_own_job("scancel", f"--signal={signal.Signals[name].value}")

    def mail_at_end(self, recipients: str) -> bool:
        try:
            shown = run_command(["scontrol", "show", "job", self.full_id], _QUERY_SECONDS, env=_for_own_cluster()).out
            if "MailType=" in shown and f"MailUser={recipients} " not in shown:  # The script has mail of its own.
                return False
            argv = ["scontrol", "update", f"JobId={self.full_id}", f"MailUser={recipients}", "MailType=END,FAIL"]
            return not run_command(argv, _QUERY_SECONDS, env=_for_own_cluster()).code
        except (GpuhopError, OSError):
            return False

    def appends_output(self) -> bool:
        try:
            config = run_command(["scontrol", "show", "config"], _QUERY_SECONDS, env=_for_own_cluster()).out
        except (GpuhopError, OSError):
            return True  # That loses nothing.
        return bool(re.search(r"(?mi)^JobFileAppend *= *(1|yes)", config))

    def stop_outcome(self, log: str) -> Optional[Outcome]:
        state = "PREEMPTED" if self.is_preempted() else states.state_in_log(log)
        return states.FAILURES[state] if state in ("TIMEOUT", "PREEMPTED", "CANCELLED") else None

    def requeue(self) -> None:
        self._act_on_own_job("scontrol", "requeue")

    def cancel(self) -> None:
        self._act_on_own_job("scancel")

    def _own_field(self, name: str) -> str:
        """Return a field of squeue's row for this job, or "" if squeue gives none."""
        try:
            argv = ["squeue", "-h", "-j", self.full_id, "-O", name]
            return run_command(argv, _QUERY_SECONDS, env=_for_own_cluster()).out.strip()
        except (GpuhopError, OSError):
            return ""

    def _act_on_own_job(self, *command: str) -> None:
        done = run_command([*command, self.full_id], _TIMEOUT_SECONDS, env=_for_own_cluster())
        if done.code:
            raise GpuhopError(f"{' '.join(command)} failed: {done.output}")

    def _step(self, nodes: List[str], tasks_per_node: int) -> List[str]:
        """Return the start of an `srun` whose tasks have all of the job's CPUs and GPUs on these nodes."""
        return [
            "srun",
            "--overlap",
            "--cpu-bind=none",
            "--export=ALL",
            f"--nodes={len(nodes)}",
            f"--nodelist={','.join(nodes)}",
            f"--ntasks={len(nodes) * tasks_per_node}",
            f"--ntasks-per-node={tasks_per_node}",
            *self._gpu_flags(nodes),
            *self._step_flags,
        ]

    def _gpu_flags(self, nodes: List[str]) -> List[str]:
        """Return the flags that give a step these nodes' GPUs, since it does not always inherit them from the job."""
        if not self._environ.get("SLURM_GPUS_ON_NODE") and not self._environ.get("SLURM_GPUS"):
            return []
        if self._gpus_by_node is None:
            done = run_command(
                ["scontrol", "--details", "show", "job", self.id], _TIMEOUT_SECONDS, env=_for_own_cluster()
            )
            self._gpus_by_node = parse_gpus_by_node(done.out)
        count = min(self._gpus_by_node.get(node, 0) for node in nodes)
        if not count:
            return []
        # Where a job's --gpus fell unevenly, Slurm 22.05 gives the larger share only to a step that also says --gpus.
        return [f"--gpus={count}" if self._environ.get("SLURM_GPUS") and len(nodes) == 1 else f"--gres=gpu:{count}"]


def parse_gpus_by_node(details: str) -> Dict[str, int]:
    """Return how many GPUs a job has on each node, from the output of `scontrol --details show job`."""
    found = {}
    for hosts, gres in re.findall(r"(?m)^\s*Nodes=(\S+) .*GRES=(\S*)", details):
        counts = re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?=[(,]|$)", gres)
        found.update(dict.fromkeys(expand(hosts), sum(map(int, counts))))
    return found


def _for_own_cluster() -> Dict[str, str]:
    """Return the environment for a command about this job, without the user's formats and choice of cluster."""
    unwanted = ("SQUEUE_", "SCANCEL_", "SLURM_TIME_FORMAT", "SLURM_CLUSTERS")
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
