"""These functions return sentences about tasks, and about how a job ended."""

import itertools
from typing import TYPE_CHECKING

from ..jobs import notify
from ..jobs.handle import JobHandle
from ..jobs.logs import last_lines
from ..model.status import Status
from ..remote.jobdir import notifications, paths
from ..remote.jobdir.journal import FAILURES, TASK_STATES, TaskStatus
from ..remote.system import formatting
from ..remote.system.causes import Cause
from ..remote.system.errors import GpuhopError
from ..remote.system.files import Json
from . import output, packing

if TYPE_CHECKING:
    from ..features.report.usage import Usage

FAILED_OUTCOMES = [TASK_STATES[state] for state in FAILURES]

_FAILURES_IN_REPORT = 10
_LINES_PER_FAILURE = 5
_LINES_OF_A_STAGE = 30
_TASKS_DIAGNOSED = 50
_TOO_SHORT_FOR_SAMPLES = 2.0


def describe_ending(handle: JobHandle, event: Json) -> str:
    """Return a sentence about the task attempt of an "ended" event."""
    task = handle.progress.ledger.status(event["task"], 0.0)._replace(state=event["outcome"])
    if "crowded" in event:
        return _describe_task(handle, task, ", and runs again with fewer", packing.describe_crowding(event))
    return _describe_task(handle, task, ", and runs again" if event.get("retry") else "")


def _describe_task(handle: JobHandle, task: TaskStatus, remark: str = "", ending: str = "") -> str:
    how = {
        "timeout": "timed out",
        "oom": "ran out of memory",
        "failed": f"failed with {formatting.exit_code(task.exit_code or 0)}",
        "pruned": "was pruned",
        "cancelled": "was cancelled",
    }
    if task.cause:
        how["failed"] = formatting.TASK_FAULTS.get(task.cause, "failed")
    label = output.shorten(output.task_label(handle.tasks[task.task]), 120)
    when = f"after {formatting.duration(task.seconds or 0)} on {task.place}"
    return f"task {task.task} {ending or how.get(task.state, task.state)} {when}{remark}: {label}"


def ending(handle: JobHandle, status: Status, with_stage_log: bool) -> str:
    """Return the closing summary of a job: its outcome, its GPU use, its failures, and what to do next."""
    lines = [headline(status)]
    lines += [f"--per-gpu auto chose {line}" for line in packing_found(handle, status)]
    if status.starts and (crowded := handle.progress.ledger.crowded_attempts):
        lines.append(
            f"{formatting.count(crowded, 'attempt')} ran out of memory or time beside others, at no cost to --retries"
        )
    if use := gpu_use(handle, status):
        # A crash explains idle GPUs better than any advice.
        has_crashed = status.state in ("failed", "oom") and not status.tasks.succeeded
        lines.append(use.describe())
        if not has_crashed:
            lines += use.advice
    if status.starts and handle.progress.ledger.search.values:
        from ..features.report.standings import best_in_journal

        if best := best_in_journal(handle, status):
            lines.append(output.one_line(best.describe()))
    lines += [f"Note: {problem}" for problem in notification_problems(handle, status)]
    if status.stage:
        if with_stage_log and status.state != "cancelled":
            lines += _stage_log(handle, status)
    elif status.record.kind == "sweep" and status.starts:
        lines += _failures(handle, status)
    if status.state not in ("succeeded", "cancelled") and status.shards:
        lines += _diagnosis(handle, status)
    if status.cause is Cause.DEPENDENCY_FAILED:
        lines.append(f"Once that has been resumed: gpuhop resume {status.record.id}")
    elif status.tasks.cancelled == status.tasks.total:
        lines.append(f"To run one again: gpuhop resume {status.record.id} --task N")
    elif status.state != "succeeded" and status.shards and status.cause is not Cause.CHECK_FAILED:
        lines += _how_to_resume(handle, status, lines)
    return "\n".join(lines)


def _how_to_resume(handle: JobHandle, status: Status, said: list[str]) -> list[str]:
    """Return the line with the command that resumes the job, unless a fix has just given that command."""
    command = f"gpuhop resume {status.record.id}"
    if any(line.rstrip(".").endswith(command) for line in said):
        return []
    again = "run it again" if status.record.kind == "run" else "run the tasks that did not succeed"
    code = ", with the code that was submitted" if handle.job.snapshot else ""
    return [f"To {again}{code}: {command}"]


def packing_found(handle: JobHandle, status: Status) -> list[str]:
    """Return what --per-gpu auto has found, unless the job has since been resumed with a fixed number."""
    if not status.starts or status.stage:
        return []
    packings = handle.progress.ledger.packings
    if not (packings and handle.settings(status).per_gpu_auto):
        return []
    return packing.describe(packings.values(), is_running=status.state == "running")


def notification_problems(handle: JobHandle, status: Status) -> list[str]:
    """Return what failed in the last attempt at --notify and --on-end, for a job that has ended."""
    if not (status.has_ended and status.shards):
        return []
    settings = handle.settings(status)
    if not (settings.notify or settings.on_end):
        return []
    return notify.problems(handle.store.call(notifications.last_attempt))


def gpu_use(handle: JobHandle, status: Status) -> "Usage | None":
    """Return how busy the job's GPUs were, or None if it ran too briefly or its samples cannot be read."""
    if not status.starts or (status.seconds or 0) < _TOO_SHORT_FOR_SAMPLES:
        return None
    from ..features.report import samples

    try:
        return samples.assess(handle, status)
    except (GpuhopError, OSError):  # The rest of the summary must still be printed.
        return None


def headline(status: Status) -> str:
    """Return one sentence with the job's state, time, reason and cost."""
    text = f"job {status.record.id} {formatting.ENDINGS.get(status.state, status.state)}"
    if status.seconds is not None and status.state != "lost":
        text += f" after {formatting.duration(status.seconds)}"
    if status.reason and status.cause is not Cause.CANCELLED_BY_USER:
        text += f": {status.reason}"
    if status.record.kind == "sweep" and status.exit_code != 1 and not status.stage:
        text += f" ({status.tasks.describe()})"
    if status.cost is not None:
        text += f". It cost {formatting.money(status.cost)}"
    return text


def _diagnosis(handle: JobHandle, status: Status) -> list[str]:
    """Return the lines that say why the job failed, or none if the cause is unknown."""
    from ..features.why.job import as_json
    from .diagnosis import describe

    found = as_json(handle, status, max_tasks=_TASKS_DIAGNOSED)
    has_advice = status.cause is Cause.PYTHON_ENV_FAILED
    if found["cause"] == "unknown" and len(found.get("groups", [])) < 2 and not has_advice:
        return []
    first, *rest = describe(found, with_evidence="groups" not in found and status.cause is not Cause.CHECK_FAILED)
    return ["Why:", first, *rest] if "groups" in found else [f"Why: {first}", *rest]


def _stage_log(handle: JobHandle, status: Status) -> list[str]:
    """Return the log tail of the stage that the job ended in: its task's, or if that never ran, its setup's."""
    stage = handle.stages[status.stage or ""]
    starts, attempts = stage.status().starts, stage.progress.ledger.attempts[0]
    if attempts:
        log = paths.task_log(0, attempts - 1)
    elif starts:
        log = paths.setup_log(starts[-1], 0)
    else:
        return []
    (tail,) = last_lines(stage.store, [log], _LINES_OF_A_STAGE)
    return ["  | " + output.shorten(output.one_line(line), 300) for line in tail]


def _failures(handle: JobHandle, status: Status) -> list[str]:
    """Return the lines about a sweep's first failed tasks, each with its log tail."""
    ledger = handle.progress.ledger
    first = (itertools.islice(ledger.tasks_in(state), _FAILURES_IN_REPORT) for state in FAILURES)
    lines = []
    shown = sorted(itertools.chain(*first))[:_FAILURES_IN_REPORT]
    logs = [paths.task_log(number, ledger.attempts[number] - 1) for number in shown]
    for number, tail in zip(shown, last_lines(handle.store, logs, _LINES_PER_FAILURE), strict=True):
        lines.append("  " + _describe_task(handle, ledger.status(number, 0.0)))
        lines += ["    | " + output.shorten(output.one_line(line), 300) for line in tail]
    job_id = status.record.id
    if status.tasks.failed > len(shown):
        lines.append(f"  and {status.tasks.failed - len(shown):,} more: gpuhop status {job_id} --state failed")
    if shown:
        lines.append(f"To read a whole log: gpuhop logs {job_id} --task {shown[0]}")
    return lines
