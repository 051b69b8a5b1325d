"""From what Run:ai and the job folder say to the state of a shard. Run:ai gives no exit codes."""

import re

from ...remote.system import formatting
from ...remote.system.files import Json
from ..state import NOT_SEEN_YET, Outcome, weigh

ENDED = ("succeeded", "completed", "failed", "deleted", "timedout", "stopped", "error", "oomkilled", "evicted")

_BAD_IMAGE = re.compile(r"ImagePullBackOff|ErrImageNeverPull|InvalidImageName|Back-off pulling image", re.I)


def is_unsettled(shard: Json) -> bool:
    """Whether Run:ai has anything to add."""
    summary = shard["summary"] or {}
    return bool(shard["submission"] and not shard["saved"] and (not summary.get("ended") or summary.get("requeue")))


def is_working(shard: Json) -> bool:
    return bool(shard["summary"] and not shard["summary"]["ended"] and not shard["saved"])


def is_over(workload: Json) -> bool:
    return bool(workload) and (workload["phase"] in ENDED or _has_bad_image(workload))


def judge(shard: Json, outage: str | None) -> Outcome:
    """`outage` is runai's error, if it gave no answer."""
    return _judge(shard, shard["workload"] or {}, outage)._replace(
        native_id=shard["name"] if shard["submission"] else None
    )


def _judge(shard: Json, workload: Json, outage: str | None) -> Outcome:
    summary = shard["summary"] or {}
    if summary.get("ended") and not summary.get("requeue"):
        return _ending(shard, {})
    if workload and not is_over(workload):
        if is_working(shard) and workload["phase"] in ("running", "degraded", "updating", "terminating"):
            return Outcome("running", None)
        if workload["phase"] == "running" or (is_working(shard) and workload["phase"] == "initializing"):
            return Outcome("queued", "starting")
        again, why = "requeued; " * shard["started"], f": {workload['detail']}" * bool(workload["detail"])
        return Outcome("queued", f"{again}Run:ai says {workload['phase']}{why}")
    if not workload and outage and shard["submission"]:
        return Outcome("unknown", outage)
    if not workload and not shard["cancelled"] and not shard["started"] and shard["is_new"]:
        return Outcome("queued", "starting")
    return _ending(shard, workload)


def _ending(shard: Json, workload: Json) -> Outcome:
    theirs = None
    if _has_bad_image(workload):
        theirs = Outcome("failed", f"its image cannot be pulled: {workload['detail'] or workload['phase']}")
    elif workload.get("is_oom") or workload.get("phase") == "oomkilled":
        theirs = Outcome("oom", formatting.OUT_OF_MEMORY)
    elif workload.get("phase") == "timedout":
        theirs = Outcome("timeout", "Run:ai ended it at the project's time limit")
    if settled := weigh(shard, theirs, True, ""):
        return settled
    said = shard.get("last_words") or workload.get("said") or workload.get("detail")
    if workload.get("phase") in ("succeeded", "completed"):
        return Outcome("lost", NOT_SEEN_YET)
    if shard["started"]:
        return Outcome("lost", "its pod ended and left no result" + f": {said}" * bool(said))
    if workload:
        return Outcome("failed", f"the runner did not start: {said or 'can the pods see the root of the target?'}")
    return Outcome("lost", "Run:ai does not know it, and it never started")


def _has_bad_image(workload: Json) -> bool:
    return bool(_BAD_IMAGE.search(f"{workload.get('phase')} {workload.get('detail')}"))
