"""From the mirror of a job, and the note of what the service said, to the state of a shard."""

from ...remote.system.files import Json
from ..state import Verdict, weigh
from .mirror import Note

_TO_REQUEUE = "only a client can submit it again, as `gpuhop wait` does"


def judge(shard: Json, is_run: bool, service: str) -> Verdict:
    note: Note | None = shard["note"]
    if note is None or (note.native_id is None and not note.failure):
        if shard["cancelled"]:
            return Verdict("cancelled", "cancelled by the user")
        if shard["is_being_made"] and not (note and note.state == "ended"):
            return Verdict("queued", note.reason if note else "starting")
        return Verdict("lost", f"{service} does not know it: it was never submitted")
    if not note.is_closed:
        verdict = Verdict(note.state, note.reason) if note.state != "ended" else Verdict("running", None)
        return verdict._replace(native_id=note.native_id)
    verdict = _ending(shard, note, is_run, service)
    if note.may_requeue and not shard["cancelled"] and (verdict.state == "preempted" or _summary(shard).get("requeue")):
        verdict = Verdict("queued", f"{verdict.reason}; {_TO_REQUEUE}", awaits_client=True)
    elif shard["lacks"] and not verdict.reason:
        verdict = verdict._replace(reason="files that it kept went with its pod, before a client had collected them")
    return verdict._replace(native_id=note.native_id)


def _ending(shard: Json, note: Note, is_run: bool, service: str) -> Verdict:
    theirs = Verdict(*note.failure) if note.failure else None
    is_done = shard["closing"] and _summary(shard).get("state") in ("succeeded", "failed")
    if theirs and theirs.state in ("preempted", "timeout") and is_done:
        theirs = None  # It struck a pod that was only waiting for the client.
    if settled := weigh(shard, theirs, is_run, f"{service} says: {theirs and theirs.reason}"):
        return settled
    said = f": {note.last_words}" if note.last_words else ""
    if shard["started"]:
        return Verdict("lost", f"its pod ended and left no result{said}")
    if said:
        return Verdict("failed", f"the runner did not start{said}")
    kept = "" if note.is_durable else ", and with no volume, so is all that it wrote"
    return Verdict("lost", f"its pod is gone{kept}")


def _summary(shard: Json) -> Json:
    return shard["summary"] or {}
