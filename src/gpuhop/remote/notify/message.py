"""This module writes the message that announces a job's end."""

from collections import Counter
from typing import Dict, List, NamedTuple, Optional, Sequence

from ..checks.tokens import SHORTEST_SECRET, masked
from ..diagnosis import endings, root_cause
from ..diagnosis.root_cause import Diagnosis, of_cause
from ..jobdir import file_access, paths, starts
from ..jobdir.journal import FAILURES, Counts, Ledger
from ..jobdir.spec import Job, read_job
from ..system import formatting, wire
from ..system.causes import Cause
from ..system.files import Json

_TASKS_DIAGNOSED = 20


class Message(NamedTuple):
    """A message has a subject and a text for people, and the keys of `status --json` for programs."""

    subject: str
    text: str
    fields: Json

    def without(self, secrets: Sequence[str]) -> "Message":
        """Return the message with those values masked. A cause may quote the job's log."""

        def mask(text: str) -> str:
            for secret in (secret for secret in secrets if len(secret) >= SHORTEST_SECRET):
                text = text.replace(secret, "***")
            return text

        fields = {
            name: mask(value) if name in ("reason", "why") and value else value for name, value in self.fields.items()
        }
        return Message(self.subject, mask(self.text), fields)


@wire.endpoint
def compose(folder: str, status: Json, cause: Optional[Cause], may_quote_output: bool = True) -> Message:
    """Return the message for a job that has ended, given as `status --json` has it.

    A sender that does not know the job's secrets cannot mask them, and so may not quote what the job printed.
    """
    if not may_quote_output and status["state"] in ("failed", "lost") and status["exit_code"] is None:
        status = dict(status, reason=None)  # It may end with a line of a log.
    subject = f"{status['name']} {formatting.ENDINGS.get(status['state'], status['state'])}"
    took = "" if status["seconds"] is None else f" after {formatting.duration(status['seconds'])}"
    lines = [f"{subject}{took} (job {status['id']} on {status['target']})", f"State: {status['state']}"]
    if status["reason"]:
        lines[-1] += f": {status['reason']}"
    lines.append(f"Tasks: {Counts(**status['tasks']).describe()}")
    if status["cost"] is not None:
        lines.append(f"Cost: {formatting.money(status['cost'])}")
    fields = dict(status, cause=None, why=None)
    if status["state"] != "succeeded":
        found = _diagnose(paths.stage(folder, status["stage"]) if status["stage"] else folder, status, cause)
        found = found if may_quote_output else of_cause(found.cause)
        fields.update(cause=found.cause, why=masked(found.summary))
        lines.append(f"Why: {fields['why']} [{found.cause}]")
    text = "\n".join(" ".join(formatting.without_escapes(line).split()) for line in lines)
    return Message(f"gpuhop: {subject} (job {status['id']})", masked(text), fields)


def _diagnose(folder: str, status: Json, cause: Optional[Cause]) -> Diagnosis:
    """Return the commonest cause among the failed tasks, or else that of the job as a whole."""
    job, names = read_job(folder), starts.list_starts(folder)
    if cause is Cause.DEPENDENCY_FAILED:
        return of_cause("cancelled", f"The job never started: {status['reason']}.")
    if cause in (Cause.SETUP_FAILED, Cause.PYTHON_ENV_FAILED) and names:
        found = _of_log(folder, job, paths.setup_log(names[-1], 0))
        return found._replace(summary=f"In --setup: {found.summary}")
    ledger = starts.replay(folder, job, None, names)
    failed = [task for state in FAILURES for task in ledger.tasks_in(state)]
    if failed and status["state"] == "failed":
        return _of_tasks(folder, job, ledger, failed[:: len(failed) // _TASKS_DIAGNOSED + 1])
    known = endings.BY_STATE.get(status["state"]) or (cause and endings.BY_CAUSE.get(cause))
    return of_cause(known) if known else of_cause("unknown", f"The job ended as {status['state']}: {status['reason']}.")


def _of_tasks(folder: str, job: Job, ledger: Ledger, tasks: List[int]) -> Diagnosis:
    by_cause: Dict[str, Diagnosis] = {}
    causes = []
    for task in (ledger.status(number, 0.0) for number in tasks):
        members = range(min(ledger.members.get(task.attempts - 1, 1), endings.MAX_MEMBERS))
        logged = [_of_log(folder, job, paths.task_log(task.task, task.attempts - 1, member)) for member in members]
        found = endings.of_task(task, endings.strongest(logged), bool(job.script))
        by_cause.setdefault(found.cause, found)
        causes.append(found.cause)
    return by_cause[Counter(causes).most_common(1)[0][0]]


def _of_log(folder: str, job: Job, name: str) -> Diagnosis:
    tail = file_access.read(f"{folder}/{name}", -endings.LOG_BYTES[job.kind], -1)
    return root_cause.diagnose([tail or b""], has_failed=True)
