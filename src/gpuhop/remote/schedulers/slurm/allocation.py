"""The Slurm allocation that the runner is in: its nodes, its steps, its time."""

import os
import re
from typing import Dict, List, Mapping, Optional

from ...system.commands import run_command, which
from ...system.errors import GpuhopError

_TIMEOUT_SECONDS = 60.0
_QUERY_SECONDS = 10.0

# What would make a step smaller than the job, or lay it out for another.
_STEP_SHAPING = re.compile(
    r"SLURM_(NTASKS|NPROCS|NNODES|CPUS_PER_TASK|TRES_(PER_TASK|BIND)|GPUS_PER_TASK|GPUS$|[CG]PU_BIND|MEM_BIND"
    r"|DISTRIBUTION|LABELIO|UNBUFFEREDIO|EXACT|STD(IN|OUT|ERR)MODE|PTY_|EXPORT_ENV)|SRUN_"
)


def size(environ: Mapping[str, str]) -> int:
    """The nodes that a job started here may spread over. 0 outside an allocation, or within a share of one."""
    is_share = "GPUHOP_JOB" in environ or environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    if is_share or not environ.get("SLURM_JOB_ID") or not which("srun"):
        return 0
    nodes = environ.get("SLURM_JOB_NUM_NODES", "")
    return int(nodes) if nodes.isdigit() else 0


def node_names() -> List[str]:
    answer = run_command(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]], _TIMEOUT_SECONDS)
    if answer.code or not answer.out.split():
        raise GpuhopError(f"cannot list the job's nodes. scontrol says: {answer.output}")
    return answer.out.split()


def step(nodes: List[str], tasks_per_node: int = 1) -> List[str]:
    """The start of an `srun` whose tasks have all of the job's CPUs and GPUs on these nodes."""
    return [
        "srun",
        "--overlap",
        "--cpu-bind=none",
        "--export=ALL",
        f"--nodes={len(nodes)}",
        f"--nodelist={','.join(nodes)}",
        f"--ntasks={len(nodes) * tasks_per_node}",
        f"--ntasks-per-node={tasks_per_node}",
    ]


def step_environment(environ: Mapping[str, str]) -> Dict[str, str]:
    return {name: value for name, value in environ.items() if not _STEP_SHAPING.match(name)}


def seconds_left() -> Optional[int]:
    """None where there is no limit, or Slurm will not say."""
    left = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", _own_field("TimeLeft"))
    return sum(int(part or 0) * unit for part, unit in zip(left.groups(), (86400, 3600, 60, 1))) if left else None


def is_preempted() -> bool:
    """Within a site's grace time, Slurm signals a job's steps and logs nothing of why."""
    return _own_field("PreemptTime")[:1].isdigit()


def _own_field(name: str) -> str:
    env = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SLURM_TIME_FORMAT"))}
    try:
        return run_command(
            ["squeue", "-h", "-j", os.environ["SLURM_JOB_ID"], "-O", name], _QUERY_SECONDS, env=env
        ).out.strip()
    except (GpuhopError, OSError):
        return ""


def act_on_own_job(*command: str) -> None:
    """`scontrol requeue` or `scancel`. Either ends this process if it works."""
    answer = run_command([*command, os.environ["SLURM_JOB_ID"]], _TIMEOUT_SECONDS)
    if answer.code:
        raise GpuhopError(f"{' '.join(command)} failed: {answer.output}")
