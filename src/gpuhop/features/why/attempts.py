"""This module lists the attempts of a job that was requeued or resumed, each with how it ended."""

from collections.abc import Callable

from ...jobs.handle import JobHandle
from ...model.status import Status
from ...remote.diagnosis.root_cause import Diagnosis
from ...remote.jobdir import paths
from ...remote.system.files import Json

_MOST_ATTEMPTS = 30


def list_attempts(handle: JobHandle, status: Status, of_logs: Callable[[list[int]], list[Diagnosis]]) -> list[Json]:
    """Return a row for each start of the job's runner, or none if no shard has had more than one.

    `of_logs` diagnoses the logs of a run's attempts, by their numbers.
    """
    newest = paths.newest_starts(status.starts)
    if len(newest) == len(status.starts):
        return []
    rows = []
    to_explain: dict[int, Json] = {}  # By attempt.
    for name in status.starts[-_MOST_ATTEMPTS:]:
        progress = handle.progress.of_start(name)
        end = progress.end
        if end is None:
            is_current = name in newest and status.state == "running"
            end = (
                {"state": "running"}
                if is_current
                else {"state": "lost", "reason": "it left no result, as when a node fails"}
            )
        shard, number = paths.parse_start(name)
        row = {
            "attempt": number - 1,
            "shard": shard,
            "state": end["state"],
            "reason": end.get("reason"),
            "summary": None,
        }
        rows.append(row)
        has_run = progress.first_attempt is not None and handle.record.kind == "run"
        if has_run and end["state"] not in ("succeeded", "running"):
            to_explain[progress.first_attempt or 0] = row
    for row, found in zip(to_explain.values(), of_logs(list(to_explain)), strict=True):
        row["summary"] = None if found.cause in ("none", "unknown", "cancelled") else found.summary
    return rows
