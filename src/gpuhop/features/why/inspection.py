"""`describe` reports what a running job is doing."""

from ...jobs.handle import JobHandle
from ...jobs.metrics import QUIET_SECONDS
from ...model.status import Status
from ...remote.diagnosis.root_cause import Diagnosis, of_cause
from ...remote.jobdir import inspection, paths
from ...remote.system import formatting


def describe(handle: JobHandle, status: Status) -> Diagnosis:
    """Inspect a running job, and report its GPU use, its Python stacks and how long it has printed nothing."""
    if status.stage:
        handle = handle.stages[status.stage]
        status = handle.status()
    live, ledger = handle.store.live(), handle.progress.ledger
    if live is None or not status.starts:
        return of_cause("none", "The job is running, and cannot be looked into from here.")
    newest = paths.newest_starts(status.starts)
    logs = [paths.setup_log(name, 0) for name in newest]
    for task in ledger.running:
        attempt = ledger.attempts[task] - 1
        logs += [paths.task_log(task, attempt, member) for member in range(ledger.members.get(attempt, 1))]
    inspected = live.call(inspection.request, status.submission, newest, logs)
    gpus = [
        {"node": node.node, "gpu": label, "percent": percent, "megabytes": megabytes}
        for node in inspected.nodes
        for label, percent, megabytes in node.gpus
    ]
    stacks = [stack for node in inspected.nodes for stack in node.stacks or []]
    known = [gpu["percent"] for gpu in gpus if gpu["percent"] is not None]
    summary = "The job is running"
    if inspected.quiet_seconds is not None:
        summary += f", and has printed nothing for {formatting.duration(inspected.quiet_seconds)}"
    summary += "."
    if any(known):
        summary += f" Its GPUs are {sum(known) // len(known)}% busy."
    elif known:
        summary += " Its GPUs are idle."
    found = of_cause("none", summary)
    if (inspected.quiet_seconds or 0) > QUIET_SECONDS:
        found = found._replace(fix="If it hangs: gpuhop cancel {job}\nWith --idle-stop, that happens by itself.")
    if any(node.stacks is None for node in inspected.nodes):
        found = found._replace(fix=f"{found.fix}\nTo see its Python stacks, install py-spy in the job's environment.")
    return found._replace(more={"quiet_seconds": inspected.quiet_seconds, "gpus": gpus, "stacks": stacks})
