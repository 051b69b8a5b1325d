"""These functions translate what Slurm says about a job, in `squeue`, `sacct` and the job's log."""

import re
from typing import Dict, List, Optional

from ...batch_script import values
from ...jobdir import paths
from ...jobdir.result import Outcome
from ...system.causes import Cause
from ...system.formatting import OUT_OF_MEMORY
from ..base import NativeState, Phase

FAILURES = {
    "CANCELLED": Outcome("cancelled", "cancelled in Slurm, not through gpuhop"),
    "TIMEOUT": Outcome("timeout", "reached its time limit"),
    "DEADLINE": Outcome("timeout", "reached its deadline"),
    "OUT_OF_MEMORY": Outcome("oom", OUT_OF_MEMORY),
    "PREEMPTED": Outcome("preempted", "a job of higher priority took its place"),
    "NODE_FAIL": Outcome("lost", "a node failed", Cause.NODE_FAILURE),
    "BOOT_FAIL": Outcome("lost", "a node failed to boot", Cause.NODE_FAILURE),
}

_ENDED = ("COMPLETED", "FAILED", *FAILURES)
_LOGGED = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL", "JOB REQUEUE": "REQUEUED"}
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "EXPEDITING")
_HELD = ("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_NEVER = "it can never start as submitted: {}. Cancel it, and resume it with another request"
_REASONS = (
    (r"None|SchedDefer|Prolog|Cleaning", "waiting for Slurm to schedule it"),
    (r"Priority", "other jobs are ahead of it"),
    (r"Resources", "waiting for GPUs, CPUs or memory to come free"),
    (r"BeginTime", "Slurm has set a later start time"),
    (r"Dependency", "waiting for another job"),
    (r"JobArrayTaskLimit", "the array has as many elements running as its %N allows"),
    (r"Licenses|Reservation", "waiting for a licence or a reservation"),
    (r"DependencyNeverSatisfied", _NEVER.format("a job that it depends on has failed")),
    (r"PartitionTimeLimit|\w*MaxWall\w*", _NEVER.format("its time limit is over the maximum")),
    (r"PartitionNodeLimit|PartitionConfig|BadConstraints|MaxMemPerLimit", _NEVER.format("the partition cannot fit it")),
    (r"(Invalid(Account|QOS)|(Account|QOS)NotAllowed).*", _NEVER.format("its account or QOS is not allowed here")),
    (r"QOSMin\w*", _NEVER.format("it asks for less than its QOS requires")),
    (r"\w*Max\w*Per(Job|Node)\w*", _NEVER.format("it asks for more than one job may have")),
    (r"\w*Grp(?!.*Run)\w*Min(ute)?s\w*", "the account's budget may be spent"),
    (r"(QOS|Assoc)\w*|Max\w*PerAccount", "you or your group are at a limit, until other jobs end"),
    (
        r"(ReqNodeNotAvail|NodeDown|Partition(Down|Inactive)|Nodes required).*",
        "nodes are down, busy or reserved. A shorter -t may fit sooner",
    ),
    (r"JobHeld\w*|JobHoldMaxRequeue|.*requeued.held.*", "it is held, and needs `scontrol release`"),
)


def parse_rows(text: str) -> Dict[str, NativeState]:
    """Return gpuhop's jobs among rows of `id|state|reason|name`, by name."""
    found = {}
    for row in (line.strip().split("|", 3) for line in text.splitlines()):
        if len(row) == 4 and row[3].startswith("gpuhop-"):
            job_id, state, reason, name = row
            native = _native_state(job_id, state.split(" ")[0].rstrip("+"), reason)
            array_id, _, elements = job_id.partition("_")
            if not elements:
                found[name] = native
            for index in _indices(elements):  # Those that have not started share a row.
                found[paths.element_name(name, index)] = native._replace(id=paths.element_name(array_id, index))
    return found


def _indices(elements: str) -> List[int]:
    """Return the indices in `7` or `[8-99%4]`."""
    try:
        return values.array(elements.strip("[]")).indices
    except ValueError:
        return []


def explain_wait(reason: str) -> str:
    """Put Slurm's reason for a pending job into plain words."""
    matches = (plain for pattern, plain in _REASONS if re.fullmatch(pattern, reason.strip("()")))
    plain = next(matches, "waiting in Slurm")
    return plain if reason == "None" else f"{plain} ({reason})"


def state_in_log(log: str) -> Optional[str]:
    """Return the last ending that Slurm's lines in a job's log tell of. They outlast its memory of the job."""
    found = None
    for line in log.splitlines():
        cancelled = re.search(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (.*)\*\*\*", line)
        if cancelled:
            found = next((state for text, state in _LOGGED.items() if text in cancelled.group(1)), "CANCELLED")
        elif re.search(r"Detected \d+ oom.kill event", line):
            found = "OUT_OF_MEMORY"
    return found


def _native_state(job_id: str, state: str, reason: str) -> NativeState:
    if state in _HELD:
        return NativeState(job_id, Phase.QUEUED, state, explain_wait("JobHeldAdmin"))
    if state in _WAITING:
        cause = Cause.STARTING if reason == "None" else None
        return NativeState(job_id, Phase.QUEUED, state, explain_wait(reason), cause)
    if state in _ENDED:
        return NativeState(job_id, Phase.ENDED, state)
    # A state that we do not know is no ending.
    return NativeState(job_id, {"RUNNING": Phase.RUNNING, "COMPLETING": Phase.ENDING}.get(state, Phase.OTHER), state)
