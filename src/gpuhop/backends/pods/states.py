"""From the mirror of a job, and the note of what the service said, to the state of a shard."""

from ...remote.system.files import Json
from ..state import Outcome, weigh
from .mirror import PodRecord

_TO_REQUEUE = "only a client can submit it again, as `gpuhop wait` does"


def judge(shard: Json, is_run: bool, service: str) -> Outcome:
    pod_record: PodRecord | None = shard["note"]
    if pod_record is None or (pod_record.native_id is None and not pod_record.failure):
        if shard["cancelled"]:
            return Outcome("cancelled", "cancelled by the user")
        if shard["is_being_made"] and not (pod_record and pod_record.state == "ended"):
            return Outcome("queued", pod_record.reason if pod_record else "starting")
        return Outcome("lost", f"{service} does not know it: it was never submitted")
    if not pod_record.is_closed:
        outcome = (
            Outcome(pod_record.state, pod_record.reason) if pod_record.state != "ended" else Outcome("running", None)
        )
        return outcome._replace(native_id=pod_record.native_id)
    outcome = _ending(shard, pod_record, is_run, service)
    if (
        pod_record.may_requeue
        and not shard["cancelled"]
        and (outcome.state == "preempted" or _summary(shard).get("requeue"))
    ):
        outcome = Outcome("queued", f"{outcome.reason}; {_TO_REQUEUE}", needs_submit=True)
    elif shard["lacks"] and not outcome.reason:
        outcome = outcome._replace(reason="files that it kept went with its pod, before a client had collected them")
    return outcome._replace(native_id=pod_record.native_id)


def _ending(shard: Json, pod_record: PodRecord, is_run: bool, service: str) -> Outcome:
    theirs = Outcome(*pod_record.failure) if pod_record.failure else None
    is_done = shard["closing"] and _summary(shard).get("state") in ("succeeded", "failed")
    if theirs and theirs.state in ("preempted", "timeout") and is_done:
        theirs = None  # It struck a pod that was only waiting for the client.
    if settled := weigh(shard, theirs, is_run, f"{service} says: {theirs and theirs.reason}"):
        return settled
    said = f": {pod_record.last_words}" if pod_record.last_words else ""
    if shard["started"]:
        return Outcome("lost", f"its pod ended and left no result{said}")
    if said:
        return Outcome("failed", f"the runner did not start{said}")
    kept = "" if pod_record.is_durable else ", and with no volume, so is all that it wrote"
    return Outcome("lost", f"its pod is gone{kept}")


def _summary(shard: Json) -> Json:
    return shard["summary"] or {}
