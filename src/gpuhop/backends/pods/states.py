"""These functions decide a job's status from its mirror, and from its records of what the service said."""

from ...model.status import Record, Status
from ...remote.jobdir import shard_state, submissions
from ...remote.jobdir.result import CANCELLED, RUNNING, STARTING, Outcome
from ...remote.jobdir.shard_state import ShardState
from .. import state
from .mirror import Mirror, PodRecord

_TO_REQUEUE = "only a client can submit it again, as `gpuhop wait` does"


def status_of(record: Record, service: str) -> Status:
    """Return a job's status and cost from its mirror alone."""
    mirror, job = Mirror(record.folder), shard_state.job_state(record.folder)
    pods = mirror.pod_records()
    by_shard = {(pod.submission, pod.shard): pod for pod in pods}
    outcomes = [
        outcome_of(mirror, shard, by_shard.get((shard.submission, shard.shard)), record.kind == "run", service)
        for shard in job.shards
    ]
    status = state.combine(record, job, outcomes)
    billing = [pod for pod in pods if pod.began and not pod.ended]
    return status._replace(
        is_final=status.has_ended and status.state != "lost" and all(pod.is_closed for pod in pods),
        cost=sum(pod.cost for pod in pods) if any(pod.rate for pod in pods) else None,
        rate=sum(pod.rate for pod in billing),
        committed=sum(max(pod.budget - pod.cost, 0.0) for pod in billing),
    )


def outcome_of(mirror: Mirror, shard: ShardState, pod: PodRecord | None, is_run: bool, service: str) -> Outcome:
    """Return the state of one shard."""
    if pod is None or (pod.native_id is None and not pod.failure):
        if shard.is_cancelled:
            return CANCELLED
        if submissions.is_being_submitted(mirror.folder, shard.submission) and not (pod and pod.state == "ended"):
            return Outcome("queued", pod.reason, pod.cause) if pod else STARTING
        return Outcome("lost", f"{service} does not know it: it was never submitted")
    if not pod.is_closed:
        outcome = RUNNING if pod.state == "ended" else Outcome(pod.state, pod.reason, pod.cause)
        return outcome._replace(native_id=pod.native_id)
    outcome = state.of_ended(shard, _ending(mirror, shard, pod, service), is_run)
    if not (pod.failure or shard.result or shard.is_cancelled):
        outcome = outcome._replace(cause=pod.ending_cause or outcome.cause)
    if pod.may_requeue and not shard.is_cancelled and (outcome.state == "preempted" or shard.asks_for_requeue):
        outcome = Outcome("queued", f"{outcome.reason}; {_TO_REQUEUE}", needs_submit=True)
    elif not outcome.reason and not pod.is_durable and mirror.missing_files(pod):
        outcome = outcome._replace(reason="files that it kept went with its pod, before a client had collected them")
    return outcome._replace(native_id=pod.native_id)


def _ending(mirror: Mirror, shard: ShardState, pod: PodRecord, service: str) -> state.Ending:
    """Return what a closed record says about how its pod ended."""
    failure = pod.failure_outcome
    is_done = shard.summary and shard.summary.state in ("succeeded", "failed") and mirror.exit_manifest(pod)
    if failure and failure.state in ("preempted", "timeout") and is_done:
        failure = None  # The job had finished, and its pod was only waiting for the client.
    if pod.last_words:
        without_runner = state.with_output("failed", "the runner did not start", pod.last_words)
    elif pod.is_durable:
        without_runner = Outcome("lost", "its pod is gone")
    else:
        without_runner = Outcome("lost", "its pod is gone, and with no volume, so is all that it wrote")
    remark = f"{service} says: {failure.reason}" if failure else ""
    return state.Ending(without_runner, failure, remark, output=pod.last_words, vanished="its pod ended")
