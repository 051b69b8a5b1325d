"""The runner of the last shard to end announces the job's end."""

import os
import time
from typing import Optional, Tuple

from ..jobdir import notifications, paths, shard_state, starts
from ..jobdir.notifications import Request, Turn
from ..jobdir.result import Outcome, of_whole_job
from ..jobdir.shard_state import JobState
from ..jobdir.spec import Job, Submission
from ..schedulers.base import Allocation
from ..schedulers.managed_start import ManagedStart
from ..system.files import Json
from . import delivery, message

_PAUSES_SECONDS = (0.0, 1.0, 3.0)  # Before each try.
_ON_END_SECONDS = 600.0
_MARGIN_SECONDS = 15.0  # Before a scheduler's time limit, which would turn the job's state into a timeout.


def announce(
    folder: str,
    job: Job,
    submission: Submission,
    request: Request,
    managed: Optional[ManagedStart],
    allocation: Optional[Allocation],
) -> None:
    """Send the message and run --on-end, if the whole job has ended. `allocation` is given if it is the job's own."""
    if _has_shard_to_come(folder, job, submission):
        return
    settings, state = submission.settings, shard_state.job_state(folder)
    endings = [shard.own_ending for shard in state.shards]
    if not endings or not all(endings):
        return
    turn = notifications.take_turn(folder, request, is_by_runner=True)
    if turn is None:
        return
    status, outcome = _status(folder, job, state, request)
    if managed:
        status["native_id"] = paths.array_name(allocation.full_id) if allocation else None
    if managed and request.rate:
        status["cost"] = round(request.spent + request.rate * managed.billed_seconds(request.rate) / 3600, 4)
        status["cost_per_hour"] = 0.0
    os.environ.update({name: value for name, value in settings.env.items() if name.lower().endswith("_proxy")})
    if request.address:
        secrets = [os.environ.get(name, "") for name in settings.secrets]
        failure = _send(request.address, message.compose(folder, status, outcome.cause).without(secrets), allocation)
        turn = Turn(request, delivery.with_result(turn.attempt, failure))
    if request.on_end:
        turn = Turn(request, turn.attempt._replace(has_run_on_end=True))
        notifications.record(folder, turn)
        left = allocation.seconds_left() if allocation else None
        patience = _ON_END_SECONDS if left is None else min(_ON_END_SECONDS, max(left - _MARGIN_SECONDS, 5.0))
        error = delivery.run_on_end(folder, request.on_end, status["state"], settings.env, patience)
        turn = Turn(request, turn.attempt._replace(on_end_error=error))
    notifications.record(folder, Turn(request, turn.attempt._replace(ended=time.time())))


def _has_shard_to_come(folder: str, job: Job, submission: Submission) -> bool:
    """Tell whether the submission's last shard has yet to start. That spares most elements of an array reading all."""
    return job.shards > 1 and not starts.of_submission(
        folder, max(submission.shards or [job.shards - 1]), submission.number
    )


def _send(address: str, text: message.Message, allocation: Optional[Allocation]) -> Optional[delivery.Failure]:
    """Try a few times, and then, for mail, leave it to the scheduler. Return the last failure, if all fails."""
    failure = None
    for pause in _PAUSES_SECONDS:
        time.sleep(pause)
        failure = delivery.send(address, text)
        if not failure or failure.is_permanent or failure.may_have_arrived:
            break
    if failure and address.startswith("mailto:") and allocation and allocation.mail_at_end(address[len("mailto:") :]):
        return None
    return failure


def _status(folder: str, job: Job, state: JobState, request: Request) -> Tuple[Json, Outcome]:
    """Return the job as `status --json` gives it, and its outcome."""
    tasks, outcome = of_whole_job(
        [shard.tasks for shard in state.shards], [shard.own_ending for shard in state.shards if shard.own_ending]
    )
    stage = None
    for name in job.stages if outcome.state == "failed" else ():
        shards = shard_state.job_state(paths.stage(folder, name)).shards
        ending = shards[0].own_ending if shards else None
        if ending and ending.state != "succeeded" and stage is None:
            stage, outcome = name, ending._replace(reason=f"its {name} stage did not succeed: {ending.reason}")
    summaries = [shard.summary for shard in state.shards if shard.summary]
    began = [summary.began for summary in summaries if summary.began]
    status = {
        "id": job.id,
        "name": job.name,
        "target": request.target,
        "state": outcome.state,
        "reason": outcome.reason,
        "exit_code": outcome.exit_code,
        "native_id": str(os.getpid()),
        "tasks": tasks._asdict(),
        "kind": job.kind,
        "created": job.created,
        "seconds": round(max(summary.updated for summary in summaries) - min(began), 3) if began else None,
        "folder": folder,
        "stage": stage,
        "cost": None,
        "cost_per_hour": None,
    }
    return status, outcome
