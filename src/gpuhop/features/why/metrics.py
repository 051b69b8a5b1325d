"""`with_problems` adds what tasks' metrics show to the diagnosis of a job or a task that has not failed."""

from collections.abc import Sequence

from ...jobs import metrics
from ...jobs.handle import JobHandle
from ...model.status import Status
from ...remote.diagnosis.root_cause import Diagnosis, of_cause

_FOR_A_DIVERGED_TASK = "To have such a task fail at once, add --stop-on-nan"


def with_problems(handle: JobHandle, status: Status, tasks: Sequence[int], found: Diagnosis) -> Diagnosis:
    """Return the diagnosis, changed if the loss of one of those tasks is not finite, or if one has gone quiet."""
    values = metrics.glance(handle, status, tasks)
    quiet = metrics.quiet_tasks(values) if handle.record.kind == "sweep" else None
    if quiet:
        fix = "If it hangs: gpuhop cancel {job} --task TASK\nWith --task-idle, such a task fails by itself."
        longest = max(values, key=lambda task: values[task].quiet_seconds or 0.0)
        found = found._replace(summary=f"{found.summary} But {quiet}.", fix=fix.replace("TASK", str(longest)))
    if bad := metrics.bad_losses(values):
        advice = of_cause("diverged").fix.partition("\n")[0]
        summary = f"{found.summary} {'And' if quiet else 'But'} {bad}."
        return found._replace(cause="diverged", summary=summary, fix=f"{advice}\n{_FOR_A_DIVERGED_TASK}")
    return found
