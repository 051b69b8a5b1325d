"""These functions diagnose a task or a job from how it ended, together with what its logs show."""

import signal
from typing import List

from ..jobdir.journal import TaskStatus
from ..system import formatting
from ..system.causes import Cause
from . import root_cause
from .root_cause import Diagnosis, of_cause

BY_STATE = {"oom": "host-oom", "timeout": "time-limit", "preempted": "preempted", "cancelled": "cancelled"}
BY_CAUSE = {
    Cause.IMAGE_PULL: "image-pull",
    Cause.DISK_FULL: "disk-full",
    Cause.NODE_FAILURE: "node-failure",
    Cause.DRIVER_MISMATCH: "driver-mismatch",
    Cause.NO_GPU: "no-gpu",
    Cause.MISSING_DATA: "corrupt-data",
}
LOG_BYTES = {"run": 8 << 20, "sweep": 256 << 10}  # How much of the end of each log is read.
MAX_MEMBERS = 64


def of_task(task: TaskStatus, found: Diagnosis, is_element: bool) -> Diagnosis:
    """Diagnose a failed task from its state, its exit code, and what was found in its logs."""
    if task.state == "timeout" and is_element:
        return of_cause("time-limit", "The script reached its time limit, or ended after its --signal warned of it.")
    if task.state == "timeout":
        return of_cause("time-limit", "The task reached its --task-time.")._replace(
            fix="For twice the time: gpuhop resume {job} --task-time {task_time}"
        )
    if task.cause == Cause.DIVERGED.value:
        return of_cause("diverged", evidence=found.evidence)
    if task.cause == Cause.TASK_IDLE.value:
        idle = of_cause("idle", evidence=found.evidence)
        is_explained = found.strength >= root_cause.SYMPTOM and found.cause not in ("cancelled", "python-exception")
        return found._replace(summary=f"{found.summary} Then it went quiet.") if is_explained else idle
    code = task.exit_code or 0
    if task.state == "oom":
        return found if found.cause == "host-oom" else of_cause("host-oom")
    if found.strength > root_cause.ENDING:
        return found
    if code == 128 + signal.SIGKILL:
        return of_cause(
            "host-oom",
            "It was killed with SIGKILL, which almost always means that the host ran out of memory.",
            found.evidence,
        )
    if code in (126, 127) and "--data" not in found.fix:
        return of_cause("bad-command", found.summary if "could not be found" in found.summary else None, found.evidence)
    return found._replace(summary=f"{found.summary} It ended with {formatting.exit_code(code)}.") if code else found


def strongest(found: List[Diagnosis]) -> Diagnosis:
    """Return the strongest of the diagnoses of a task's nodes or ranks, and name those that have it."""
    members = range(len(found))
    best = max(found, key=lambda each: (each.strength, each.cause != "cancelled"))
    if len(found) == 1:
        return best
    alike = [
        member for member in members if (found[member].cause, found[member].strength) == (best.cause, best.strength)
    ]
    return best._replace(
        summary=root_cause.on_ranks(best.summary, alike, "node or rank log"),
        more={**best.more, "member": found.index(best)},
    )
