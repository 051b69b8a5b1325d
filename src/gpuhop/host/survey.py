"""The facts from which the state of many jobs is told, gathered in one call."""

import os
import time
from typing import List, Optional

from ..formats import files, paths
from ..formats.errors import GpuhopError, explain
from ..formats.files import Json
from ..formats.request import Job
from ..runner import processes, starts

_HEARTBEAT_LIFE_SECONDS = 120.0


def survey(folders: List[str]) -> List[Json]:
    """For each job `{"submission", "cancelled", "shards"}`, or `{"error"}`."""
    found = []
    for folder in folders:
        try:
            found.append(_survey_job(folder))
        except GpuhopError as error:
            found.append({"error": str(error)})
        except OSError as error:
            gone = not os.path.exists(folder)
            found.append({"error": f"its folder is gone: {folder}" if gone else explain(error), "gone": gone})
    return found


def newest_submission(names: List[str]) -> int:
    return max((int(name[:-5]) for name in names if name.endswith(".json") and name[:-5].isdigit()), default=0)


def _survey_job(folder: str) -> Json:
    job = files.known_fields(Job, files.read_json(f"{folder}/{paths.JOB}"))
    submissions = os.listdir(f"{folder}/{paths.SUBMISSIONS}")
    number = newest_submission(submissions)
    return {
        "submission": number,
        "cancelled": f"{number}.cancel" in submissions,
        "shards": [_survey_shard(folder, job, shard, number) for shard in range(job.shards)],
    }


def _survey_shard(folder: str, job: Job, shard: int, submission: int) -> Json:
    """`alive` is about the runner or, until there is one for this submission, the process that starts it."""
    names = starts.list_starts(folder, shard)
    summary = _sound_summary(folder, names[-1]) if names else None
    if summary and summary["ended"] and summary["submission"] == submission:
        return {
            "starts": names,
            "started": True,
            "alive": False,
            "summary": summary,
            "tasks": summary["tasks"],
        }
    owner = starts.read_optional(f"{folder}/{paths.owner(names[-1])}") if names else None
    started = bool(names) and (owner is None or owner["submission"] >= submission)
    if started:
        alive = starts.runner_is_alive(folder, names[-1])
        summary = _sound_summary(folder, names[-1])  # Again: it may have ended in between.
    else:
        owner = (starts.read_optional(f"{folder}/{paths.submission(submission)}") or {}).get("submitter")
        alive = bool(owner and processes.is_alive(owner))
        summary = None
        if starts.list_starts(folder, shard) != names:
            return _survey_shard(folder, job, shard, submission)
    facts = {"starts": names, "started": started, "alive": alive, "summary": summary, "owner": owner}
    if alive is None and summary:
        facts["has_heartbeat"] = time.time() - summary["updated"] < _HEARTBEAT_LIFE_SECONDS
    if summary and (alive is not False or summary["ended"]):
        return dict(facts, tasks=summary["tasks"])
    if started and alive is False:
        facts["last_words"] = _last_words(folder, names[-1])
    return dict(facts, tasks=starts.replay(folder, job, names).counts(shard))


def _sound_summary(folder: str, name: str) -> Optional[Json]:
    """A result counts only while its journal is as long as it was."""
    summary = starts.read_optional(f"{folder}/{paths.summary(name)}")
    if summary and summary["ended"]:
        try:
            if os.stat(f"{folder}/{paths.journal(name)}").st_size != summary["journal_bytes"]:
                return dict(summary, ended=None, damaged=True)
        except FileNotFoundError:
            return dict(summary, ended=None, damaged=True)
    return summary


def _last_words(folder: str, name: str) -> Optional[str]:
    usage = os.statvfs(folder)
    if usage.f_blocks and not usage.f_bavail:
        return "the disk is full"
    try:
        lines = files.read_bytes(f"{folder}/{paths.runner_log(name)}").strip(b"\0\n").splitlines()
    except OSError:
        return None
    return os.fsdecode(lines[-1])[:300] if lines else None
