"""From the facts of a survey to the state of a job."""

import time
from collections.abc import Callable
from typing import NamedTuple

from ..model.status import ACTIVE_STATES, Record, Status, unknown
from ..remote.system import formatting
from ..remote.system.files import Json

DAMAGED = "its journal is damaged"
NOT_SEEN_YET = "the scheduler says that it completed, but its result cannot be seen"

# Where shards differ, the first of these is the job's state.
_PRECEDENCE = (
    "running",
    "queued",
    "unknown",
    "cancelled",
    "lost",
    "oom",
    "timeout",
    "preempted",
    "failed",
    "succeeded",
)


class Outcome(NamedTuple):
    state: str
    reason: str | None
    exit_code: int | None = None
    native_id: str | None = None
    needs_submit: bool = False


def of_runner(shard: Json) -> Outcome:
    """What the job folder and the runner's process say, with no scheduler to ask."""
    summary, owner = shard["summary"] or {}, shard.get("owner") or {}
    pid = summary.get("pid") or (owner.get("pid") if shard["started"] else None)
    native_id = str(pid) if pid else None
    if summary.get("ended"):
        return Outcome(summary["state"], summary["reason"], summary["exit_code"], native_id)
    if summary.get("damaged"):
        return Outcome("lost", DAMAGED, None, native_id)
    if shard["alive"] or shard.get("has_heartbeat"):
        return Outcome(summary.get("state", "queued"), summary.get("reason", "starting"), None, native_id)
    if shard["alive"] is None:
        return Outcome("unknown", f"it was started on {owner['host']}, which has gone quiet", None, native_id)
    if _is_cancelled(shard):
        return Outcome("cancelled", "cancelled by the user", None, native_id)
    if not shard["started"]:
        return Outcome("lost", "the command that submitted it ended before a runner started")
    last_words = f": {shard['last_words']}" if shard.get("last_words") else ""
    return Outcome("lost", f"its runner died and left no result{last_words}", None, native_id)


def weigh(shard: Json, theirs: Outcome | None, is_run: bool, remark: str) -> Outcome | None:
    """Of a shard that has ended. A scheduler's failure outranks exit 0, and its success never outranks a failure."""
    summary = shard["summary"] or {}
    own = Outcome(summary["state"], summary["reason"], summary["exit_code"]) if summary.get("ended") else None
    if _is_cancelled(shard) and not (own and own.state in ("succeeded", "failed")):
        return Outcome("cancelled", "cancelled by the user")
    if theirs is None:
        return own or (Outcome("lost", DAMAGED) if summary.get("damaged") else None)
    if own and own.state == "succeeded" and not is_run:
        return own._replace(reason=f"every task succeeded, but {remark}")
    if own and own.state == theirs.state:
        return own
    return theirs._replace(exit_code=own.exit_code or None) if own and theirs.state == "oom" else theirs


def _is_cancelled(shard: Json) -> bool:
    """A cancel changes nothing for a runner that had died with all its tasks done."""
    if not shard["cancelled"]:
        return False
    has_died = shard["started"] and not (shard["summary"] or {}).get("ended")
    return not (has_died and shard["tasks"]["succeeded"] == shard["tasks"]["total"])


def milestones(surveys: list[Json]) -> object:
    """Changes when a runner starts or ends."""
    shards = [shard for facts in surveys for shard in facts.get("shards", [])]
    return [(s["submission"], s["starts"], bool((s["summary"] or {}).get("ended"))) for s in shards]


def combine(record: Record, facts: Json, judge: Callable[[Json], Outcome]) -> Status:
    if "error" in facts:
        status = unknown(record, facts["error"])
        return status._replace(state="lost") if facts.get("gone") else status._replace(is_unreadable=True)
    shards = facts["shards"]
    outcomes = [judge(shard) for shard in shards]
    tasks, outcome = shards[0]["tasks"], outcomes[0]
    if len(shards) > 1:
        tasks = {key: sum(shard["tasks"][key] for shard in shards) for key in tasks}
        outcome = min(outcomes, key=lambda each: _PRECEDENCE.index(each.state))
        if outcome.state == "failed" and outcome.exit_code:
            outcome = outcome._replace(reason=formatting.shortfall(tasks))
    summaries = [shard["summary"] for shard in shards if shard["summary"]]
    newest = max(range(len(shards)), key=lambda number: (shards[number]["submission"], number))
    return Status(
        record=record,
        state=outcome.state,
        reason=outcome.reason,
        counted=tasks,
        exit_code=outcome.exit_code,
        native_id=outcomes[newest].native_id,
        submission=facts["submission"],
        starts=tuple(name for shard in shards for name in shard["starts"]),
        shards=tuple(each.state for each in outcomes),
        seconds=_seconds(summaries, outcome.state == "running"),
        updated=max((summary["updated"] for summary in summaries), default=0.0),
        is_elsewhere=any(shard["alive"] is None for shard in shards),
        # A result can show up late on shared storage, and a preempted job can come back.
        is_final=outcome.state not in (*ACTIVE_STATES, "lost", "preempted")
        and all(shard["started"] or shard["cancelled"] for shard in shards),
    )


def _seconds(summaries: list[Json], is_running: bool) -> float | None:
    began = [summary["began"] for summary in summaries if summary["began"]]
    if not began:
        return None
    until: float = time.time() if is_running else max(summary["updated"] for summary in summaries)
    return round(max(0.0, until - float(min(began))), 3)
