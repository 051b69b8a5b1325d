"""From what Slurm and the job folder say to the state of a shard."""

import re

from ....backends.state import NOT_SEEN_YET, Outcome, weigh
from ...system.files import Json
from . import job_log
from .commands import ENDED

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "EXPEDITING")
_HELD = ("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_NEVER = "it can never start as submitted: {}. Cancel it, and resume it with another request"
_REASONS = (
    (r"None|SchedDefer|Prolog|Cleaning", "waiting for Slurm to schedule it"),
    (r"Priority", "other jobs are ahead of it"),
    (r"Resources", "waiting for GPUs, CPUs or memory to come free"),
    (r"BeginTime", "its start time has not come, as for a while after a requeue"),
    (r"Dependency", "waiting for another job"),
    (r"Licenses|Reservation", "waiting for a licence or a reservation"),
    (r"DependencyNeverSatisfied", _NEVER.format("a job that it depends on has failed")),
    (r"PartitionTimeLimit|\w*MaxWall\w*", _NEVER.format("its time limit is over the maximum")),
    (r"PartitionNodeLimit|PartitionConfig|BadConstraints|MaxMemPerLimit", _NEVER.format("the partition cannot fit it")),
    (r"(Invalid(Account|QOS)|(Account|QOS)NotAllowed).*", _NEVER.format("its account or QOS is not allowed here")),
    (r"QOSMin\w*", _NEVER.format("it asks for less than its QOS requires")),
    (r"\w*Max\w*Per(Job|Node)\w*", _NEVER.format("it asks for more than one job may have")),
    (r"\w*Grp(?!.*Run)\w*Min(ute)?s\w*", "the account's budget may be spent"),
    (r"(QOS|Assoc)\w*|Max\w*PerAccount", "you or your group are at a limit, until other jobs end"),
    (
        r"(ReqNodeNotAvail|NodeDown|Partition(Down|Inactive)|Nodes required).*",
        "nodes are down, busy or reserved. A shorter -t may fit sooner",
    ),
    (r"JobHeld\w*|JobHoldMaxRequeue|.*requeued.held.*", "it is held, and needs `scontrol release`"),
)


def explain_wait(reason: str) -> str:
    plain = next(
        (words for pattern, words in _REASONS if re.fullmatch(pattern, reason.strip("()"))), "waiting in Slurm"
    )
    return plain if reason == "None" else f"{plain} ({reason})"


def judge(shard: Json, is_run: bool, outage: str | None) -> Outcome:
    """`outage` is squeue's error, if it gave no answer."""
    row = shard["slurm"] or {}
    outcome = _judge(shard, row, is_run, outage)
    return outcome._replace(native_id=row.get("id") or shard.get("id"))


def _judge(shard: Json, row: Json, is_run: bool, outage: str | None) -> Outcome:
    state, summary = row.get("state"), shard["summary"] or {}
    if state in _WAITING or state in _HELD:
        again = "requeued; " if shard["started"] else ""
        return Outcome("queued", again + explain_wait("JobHeldAdmin" if state in _HELD else row["reason"]))
    if state and state not in ENDED:  # A state that we do not know is no ending.
        if summary.get("requeue") or (state == "COMPLETING" and summary.get("state") == "preempted"):
            return Outcome("queued", "Slurm is ending this run of it")
        if summary.get("state") == "queued" and not summary.get("ended"):
            return Outcome("queued", summary["reason"])
        return Outcome("running", None if state in ("RUNNING", "COMPLETING") else f"Slurm says {state}")
    if state is None and outage and not (summary.get("ended") and summary["state"] in ("succeeded", "failed")):
        return Outcome("unknown", f"Slurm does not answer: {outage}")
    if state is None and (shard["is_new"] or ("id" not in shard and shard["alive"] and not shard["started"])):
        return Outcome("running", None) if shard["started"] else Outcome("queued", "starting")
    return _ending(shard, state or shard.get("logged"), is_run)


def _ending(shard: Json, state: str | None, is_run: bool) -> Outcome:
    theirs = Outcome(*job_log.MEANINGS[state]) if state in job_log.MEANINGS else None
    settled = weigh(shard, theirs, is_run, f"Slurm ended the job as {state}")
    if settled:
        return settled
    if state == "COMPLETED":
        return Outcome("lost", NOT_SEEN_YET)
    said = f": {shard['last_words']}" if shard.get("last_words") else ""
    if shard["started"]:
        return Outcome("lost", f"its runner died and left no result{said}")
    if state:
        return Outcome("failed", f"the runner did not start{said or '. Can the nodes see the root of the target?'}")
    return Outcome(
        "lost", "Slurm does not know it" + (", and it never started" if "id" in shard else ": it was never submitted")
    )
