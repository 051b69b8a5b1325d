"""These functions explain why a job failed, is queued or is silent, from its logs, its checks and its scheduler."""

import itertools
import json
import math
import os
import re

from ...jobs import metrics
from ...jobs.handle import JobHandle
from ...model.status import Status
from ...remote.checks import findings
from ...remote.checks.tokens import SHORTEST_SECRET
from ...remote.diagnosis import endings, root_cause
from ...remote.diagnosis.root_cause import Diagnosis, of_cause
from ...remote.diagnosis.tracebacks import Line
from ...remote.jobdir import paths, reading
from ...remote.jobdir.batch_script import has_own_allocation
from ...remote.jobdir.journal import FAILURES, TaskStatus
from ...remote.system import formatting
from ...remote.system.causes import Cause
from ...remote.system.files import Json
from . import advice
from .attempts import list_attempts
from .metrics import with_problems


def as_json(handle: JobHandle, status: Status, task: int | None = None, max_tasks: int = 200) -> Json:
    """Return a job's diagnosis as JSON, masking those of the job's secrets that are in this process's environment."""
    diagnosis, values = explain(handle, status, task, max_tasks), advice.values(handle, status)
    document = diagnosis.to_json(values)
    if "groups" in document:
        document["groups"] = [{**each.to_json(values), "tasks": tasks} for each, tasks in document["groups"]]
    if task is None and not status.stage:
        last = handle.progress.ledger.status(0, 0.0)
        rows = list_attempts(
            handle, status, lambda numbers: _of_members(handle, [last._replace(attempts=n + 1) for n in numbers], False)
        )
        if rows:
            document["attempts"] = rows
    text = json.dumps(document)
    if status.shards:
        for name in handle.settings(status).secrets:
            if len(value := os.environ.get(name, "")) >= SHORTEST_SECRET:
                text = text.replace(json.dumps(value)[1:-1], "***")
    found: Json = json.loads(text)
    return found


def explain(handle: JobHandle, status: Status, task: int | None = None, max_tasks: int = 200) -> Diagnosis:
    """Diagnose a job, or one task of a sweep. `status` must be the handle's latest.

    Of a sweep's failed tasks, at most `max_tasks` are diagnosed.
    """
    if status.cause is Cause.DEPENDENCY_FAILED:
        fix = "Find the cause with `gpuhop why` and the last job named, and resume the jobs in their order\n"
        return Diagnosis("cancelled", f"The job never started: {status.reason}.", fix + "Then: gpuhop resume {job}")
    if status.stage and status.has_ended and status.state != "cancelled":
        stage = handle.stages[status.stage]
        found = explain(stage, stage.status())
        return found._replace(summary=f"In the {status.stage} stage: {found.summary}")
    ledger = handle.progress.ledger
    if task is not None and handle.record.kind == "sweep":
        task_status = ledger.status(task, 0.0)
        is_failed = ledger.states[task] in FAILURES
        if not is_failed:
            has_run = task_status.state in ("running", "succeeded")
            return with_problems(handle, status, [task] if has_run else [], _of_sound_task(handle, status, task_status))
        return _of_tasks(handle, [task_status])[0]
    if status.state == "succeeded":
        return with_problems(
            handle, status, metrics.worth_a_glance(handle, status), of_cause("none", "The job succeeded.")
        )
    if status.tasks.cancelled == status.tasks.total:
        return of_cause("cancelled", "All its tasks were cancelled.")._replace(
            fix="To run one: gpuhop resume {job} --task 0"
        )
    if status.state in ("queued", "unknown"):
        cause = "none" if status.state == "queued" else "unknown"
        found = of_cause(cause, f"The job is {status.state}: {status.reason}.")
        return found._replace(fix="To wait for it: gpuhop wait {job}")
    has_failed_tasks = handle.record.kind == "sweep" and status.tasks.failed > 0
    if status.state == "running":
        from .inspection import describe

        running = with_problems(handle, status, metrics.worth_a_glance(handle, status), describe(handle, status))
        return _of_sweep(handle, max_tasks, running) if has_failed_tasks else running
    if blockers := findings.errors(handle.findings(status)):
        return _of_findings(blockers)
    has_ended_by_its_tasks = has_failed_tasks and (
        status.exit_code
        or status.cause is Cause.INITIALIZER_FAILED
        or (has_own_allocation(handle.job) and status.state != "cancelled")
    )
    if has_ended_by_its_tasks:
        return _of_sweep(handle, max_tasks, None)
    return _of_ended_job(handle, status)


def _of_sound_task(handle: JobHandle, status: Status, task: TaskStatus) -> Diagnosis:
    """Diagnose a task of a sweep that has not failed."""
    record = handle.progress.ledger.search
    if task.state != "pruned" or task.task not in record.pruned_at:
        verb = {"succeeded": "has", "pruned": "was", "cancelled": "was"}.get(task.state, "is")
        return of_cause("none", f"Task {task.task} {verb} {task.state}.")
    reports = record.pruned_at[task.task]
    value, objective = record.rungs[reports][task.task], handle.settings(status).objective
    summary = f"Task {task.task} was pruned: after {formatting.count(reports, 'report')} its {objective} was {value:g}"
    fix = f"To run it to its end: gpuhop resume {{job}} --task {task.task}"
    return of_cause("none", f"{summary}, which was not among the best at that rung.")._replace(fix=fix)


def _of_findings(blockers: list[findings.Finding]) -> Diagnosis:
    """Diagnose a job that its preflight checks stopped."""
    path, _, code, message = blockers[0]
    fault, _, remedy = message.partition(". ")
    if module := re.search(r"(?:imports|runs) ([\w.]+),", fault) if code == "missing-module" else None:
        remedy = root_cause.diagnose([f"ModuleNotFoundError: No module named '{module[1]}'".encode()], True).fix
    fix = "\n".join(filter(None, [remedy, f"To go ahead anyway: gpuhop resume {{job}} --allow {code}"]))
    lines = [Line(0, each.describe()) for each in blockers[:10]]
    return Diagnosis(findings.CODES.get(code, "unknown"), f"{path}: {fault}.", fix, lines)


def _of_ended_job(handle: JobHandle, status: Status) -> Diagnosis:
    """Diagnose a job that ended as a whole, by the scheduler's reason unless the log shows what led to it."""
    reason, task_status = status.reason or "", handle.progress.ledger.status(0, 0.0)
    if status.starts and status.cause in (Cause.SETUP_FAILED, Cause.PYTHON_ENV_FAILED):
        setups = [paths.setup_log(status.starts[-1], node) for node in range(handle.settings(status).nodes or 1)]
        found = max(_of_logs(handle, setups, False), key=lambda each: each.strength)
        if found.cause == "none":
            (found,) = _of_logs(handle, setups[:1], True)
        if status.cause is Cause.SETUP_FAILED:
            found = advice.for_module_in_image(handle.settings(status), found)
            return advice.for_left_out_file(handle, found._replace(summary=f"In --setup: {found.summary}"))
        if found.cause == "no-network":
            found = found._replace(fix="Set the site's proxy in HTTPS_PROXY, or its mirror in PIP_INDEX_URL, with -e")
        elif found.cause in ("unknown", "python-exception", "missing-module"):
            found = found._replace(fix="Correct what the installer names\nThen: {new}")
        if handle.job.sampler_env and not handle.job.python_env:
            found = found._replace(fix=f"{found.fix}\nOr run with a Python that has Optuna, or with --sampler random")
        return found._replace(summary=f"The Python environment could not be built. {found.summary}")
    has_run = handle.record.kind == "run" and task_status.attempts > 0
    if has_run and status.state == "failed" and status.exit_code:
        (found,) = _of_tasks(handle, [task_status._replace(state="failed", exit_code=status.exit_code)])
        if handle.settings(status).ranks_per_gpu and not found.evidence:
            return _of_ranks_that_never_started(handle, status) or found
        return found
    if status.state in endings.BY_STATE:
        cause = endings.BY_STATE[status.state]
    elif status.cause in endings.BY_CAUSE:
        cause = endings.BY_CAUSE[status.cause]
    else:
        cause = "unknown"
    logged = _of_members(handle, [task_status], has_failed=False)[0] if has_run else of_cause("none")
    is_hang = (
        cause in ("time-limit", "unknown")
        and logged.strength >= root_cause.SYMPTOM
        and logged.cause not in ("time-limit", "python-exception", "cancelled")
    )
    if is_hang or (cause == "unknown" and logged.strength >= root_cause.CAUSE):
        return logged._replace(summary=f"{logged.summary} Then the job ended: {reason}.")
    if logged.cause == cause:
        evidence = logged.evidence
    elif has_run and cause == "unknown":
        evidence = _last_lines(handle, task_status)
    else:
        evidence = []
    found = of_cause(cause, evidence=evidence)
    if cause == "unknown":
        found = found._replace(summary=f"The job ended as {status.state}: {reason}.")
    elif cause != "cancelled":
        found = found._replace(summary=f"{found.summary} ({reason})")
    if status.cause is Cause.COST_LIMIT:
        return found._replace(fix="Raise the limit: gpuhop resume {job} --max-cost {cost}")
    return found


def _of_ranks_that_never_started(handle: JobHandle, status: Status) -> Diagnosis | None:
    """Return srun's own complaint, unless it is about a rank that ran."""
    (logged,) = _of_logs(handle, [paths.runner_log(status.starts[-1])], True)
    errors = [line for line in logged.evidence if line.text.startswith("srun: ")]
    if not errors or any(re.search(r"tasks? [\d,-]+: ", line.text) for line in errors):
        return None
    fix = "Check the target's `srun_args`, and any SLURM_MPI_TYPE in -e, --setup or your login files\nThen: {new}"
    return Diagnosis("unknown", "srun could not start the ranks.", fix, errors)


def _of_tasks(handle: JobHandle, tasks: list[TaskStatus]) -> list[Diagnosis]:
    """Diagnose each of these failed tasks."""
    handle.store.preload(paths.MANIFEST)  # The advice for a missing file looks into it.
    logged = _of_members(handle, tasks, has_failed=True)
    return [_of_task(handle, task, found) for task, found in zip(tasks, logged, strict=True)]


def _of_task(handle: JobHandle, task: TaskStatus, found: Diagnosis) -> Diagnosis:
    """Diagnose a failed task, with advice that fits the job."""
    found = advice.for_own_module(handle, advice.for_left_out_file(handle, found))
    return endings.of_task(task, found, bool(handle.job.script))


def _of_members(handle: JobHandle, tasks: list[TaskStatus], has_failed: bool) -> list[Diagnosis]:
    """Diagnose the last attempt of each task, from the logs of its nodes or ranks."""
    logs_by_task = []
    for task in tasks:
        attempt = task.attempts - 1
        members = range(min(handle.progress.ledger.members.get(attempt, 1), endings.MAX_MEMBERS))
        logs_by_task.append([paths.task_log(task.task, attempt, member) for member in members])
    found = iter(_of_logs(handle, list(itertools.chain(*logs_by_task)), has_failed))
    return [endings.strongest([next(found) for _ in logs]) for logs in logs_by_task]


def _of_logs(handle: JobHandle, names: list[str], has_failed: bool) -> list[Diagnosis]:
    """Diagnose the end of each of these logs in the job folder."""
    skipped = handle.store.call(reading.count_lines, names, endings.LOG_BYTES[handle.record.kind]) if names else []
    logs = handle.store.read_all([(name, offset) for name, (offset, _) in zip(names, skipped, strict=True)])
    return [
        root_cause.diagnose(chunks, has_failed, lines + 1) for (_, lines), chunks in zip(skipped, logs, strict=True)
    ]


def _last_lines(handle: JobHandle, task: TaskStatus) -> list[Line]:
    """Return the evidence in the log of a task's last attempt. With no sign of a failure, that is its last lines."""
    return list(_of_logs(handle, [paths.task_log(task.task, task.attempts - 1)], True)[0].evidence)


def _of_sweep(handle: JobHandle, max_tasks: int, running: Diagnosis | None) -> Diagnosis:
    """Return the most common diagnosis of a sweep's failed tasks, with all of the diagnoses under `groups`."""
    ledger = handle.progress.ledger
    failed = sorted(itertools.chain(*map(ledger.tasks_in, FAILURES)))
    groups: dict[tuple[str, str], tuple[Diagnosis, list[int]]] = {}
    stride = math.ceil(len(failed) / max_tasks)
    sample = failed[::stride]
    for task, found in zip(sample, _of_tasks(handle, [ledger.status(task, 0.0) for task in sample]), strict=True):
        is_vague = found.cause in ("python-exception", "unknown", "missing-module", "bad-command")
        detail = re.sub(r"\d+", "", found.summary) if is_vague else ""
        _, tasks = groups.setdefault((found.cause, detail), (found, []))
        tasks.append(task)
    ranked = sorted(groups.values(), key=lambda group: -len(group[1]))
    more = {"groups": ranked, "failed": len(failed), **(running.more if running else {})}
    if running:
        more["running"] = running.summary
    return ranked[0][0]._replace(more=more)
