"""The facts from which the state of many jobs is told, gathered in one call."""

import os
import time
from typing import Dict, List, Optional

from ..system import files, processes
from ..system.errors import GpuhopError, explain
from ..system.files import Json
from . import paths, starts
from .spec import Job

_HEARTBEAT_LIFE_SECONDS = 120.0
_LISTED_WITHIN_SECONDS = 15.0


def survey(folders: List[str]) -> List[Json]:
    """For each job `{"submission", "shards"}`, or `{"error"}`."""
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


def with_verdicts(folders: List[str]) -> List[Json]:
    """A survey in which each shard has the scheduler's saved verdict, and says if it was only just submitted."""
    found = survey(folders)
    for folder, facts in zip(folders, found):
        for number, shard in enumerate(facts.get("shards", [])):
            shard["saved"] = starts.read_optional(f"{folder}/{paths.native_state(shard['submission'], number)}")
            is_recent = time.time() - submitted_at(folder, shard["submission"], number) < _LISTED_WITHIN_SECONDS
            is_taken = os.path.exists(f"{folder}/{paths.native_id(shard['submission'], number)}")
            shard["is_new"] = is_recent if is_taken else shard["alive"]
    return found


def list_jobs(root: str, known: List[str]) -> List[Json]:
    """The jobs under a root that the client has no record of, and that were submitted."""
    found: List[Json] = []
    for job_id in {name for name in files.list_folder(f"{root}/jobs") if not name.startswith(".")}.difference(known):
        folder = f"{root}/jobs/{job_id}"
        try:
            if os.path.exists(f"{folder}/{paths.submission(1)}") and os.stat(folder).st_uid == os.getuid():
                found.append(dict(read_job(folder)._asdict(), tasks={}, done=[], matched=None, folder=folder))
        except (GpuhopError, OSError):
            continue
    return found


def read_job(folder: str) -> Job:
    return files.known_fields(Job, files.read_json(f"{folder}/{paths.JOB}"))


def count_tasks(folder: str, shard: int, names: List[str]) -> Dict[str, int]:
    return starts.replay(folder, read_job(folder), shard, names).counts(shard)


def next_attempt(folder: str) -> int:
    """Of the first task."""
    return starts.replay(folder, read_job(folder), 0, starts.list_starts(folder, 0)).attempts[0]


def submitted_at(folder: str, number: int, shard: int) -> float:
    written = (f"{folder}/{name}" for name in (paths.submission(number), paths.native_id(number, shard)))
    return max((os.path.getmtime(path) for path in written if os.path.exists(path)), default=0.0)


def last_words(folder: str, name: str) -> Optional[str]:
    usage = os.statvfs(folder)
    if usage.f_blocks and not usage.f_bavail:
        return "the disk is full"
    return starts.last_words(f"{folder}/{paths.runner_log(name)}")


def _survey_job(folder: str) -> Json:
    job = read_job(folder)
    names = os.listdir(f"{folder}/{paths.SUBMISSIONS}")
    numbers = sorted(int(name[:-5]) for name in names if name.endswith(".json") and name[:-5].isdigit()) or [0]
    # A resume submits only the shards that have work left.
    newest = dict.fromkeys(range(job.shards), numbers[-1])
    for number in numbers if job.shards > 1 else []:
        included = files.read_json(f"{folder}/{paths.submission(number)}").get("shards")
        newest.update(dict.fromkeys(included or range(job.shards), number))
    shards = [
        dict(_survey_shard(folder, shard, number), submission=number, cancelled=f"{number}.cancel" in names)
        for shard, number in newest.items()
    ]
    return {"submission": numbers[-1], "shards": shards}


def _survey_shard(folder: str, shard: int, submission: int) -> Json:
    """`alive` is about the runner or, until there is one for this submission, the process that starts it."""
    names = starts.list_starts(folder, shard)
    summary = _sound_summary(folder, names[-1]) if names else None
    if summary and summary["ended"] and summary["submission"] == submission:
        return {"starts": names, "started": True, "alive": False, "summary": summary, "tasks": summary["tasks"]}
    owner = starts.read_optional(f"{folder}/{paths.owner(names[-1])}") if names else None
    started = bool(names) and (owner is None or owner["submission"] >= submission)
    if started:
        alive = starts.runner_is_alive(folder, names[-1])
        summary = _sound_summary(folder, names[-1])  # Again: it may have ended in between.
    else:
        owner = (starts.read_optional(f"{folder}/{paths.submission(submission)}") or {}).get("submitter")
        # After Ctrl-C, the command that was submitting the job cancels it, and must not wait for itself.
        is_cancelled = os.path.exists(f"{folder}/{paths.cancellation(submission)}")
        is_withdrawn = is_cancelled and (submission == 0 or owner == processes.identity())
        alive = bool(owner and not is_withdrawn and processes.is_alive(owner))
        summary = None
        if starts.list_starts(folder, shard) != names:
            return _survey_shard(folder, shard, submission)
    facts = {"starts": names, "started": started, "alive": alive, "summary": summary, "owner": owner}
    if alive is None and summary:
        facts["has_heartbeat"] = time.time() - summary["updated"] < _HEARTBEAT_LIFE_SECONDS
    if summary and (alive is not False or summary["ended"]):
        return dict(facts, tasks=summary["tasks"])
    if started and alive is False:
        facts["last_words"] = last_words(folder, names[-1])
    return dict(facts, tasks=count_tasks(folder, shard, names))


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
