"""This is the client's part in `--notify` and `--on-end`: it leaves the request, and acts where no runner could."""

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import backends
from ..backends.store import JobStore
from ..model.log import log
from ..model.status import Status
from ..remote.jobdir import notifications, paths
from ..remote.jobdir.notifications import Attempt, Request, Turn
from ..remote.jobdir.spec import parse_submission
from ..remote.system import files
from ..remote.system.causes import Cause
from ..remote.system.errors import GpuhopError, explain_any

if TYPE_CHECKING:
    from .plan import PlannedStage

_ON_END_SECONDS = 30.0
_RETRY_SECONDS = 60.0

# When this process may try again, by job and submission. One command asks for a job's status many times.
_next_tries: dict[tuple[str, int], float] = {}


def request(store: JobStore, planned: Sequence["PlannedStage"], address: str | None, former: Status | None) -> None:
    """Store what is to be done when the planned submission ends. `former` is the status of a job that is resumed."""
    own = planned[-1]
    on_end = own.plan.submission.settings.on_end
    if address or on_end:
        first = former.submission + 1 if former and former.submission else 0
        spent = (former.cost or 0.0) if former else 0.0
        token, target = os.urandom(4).hex(), own.record.target.name
        store.call(notifications.store_request, Request(token, address, on_end, target, first, own.plan.rate, spent))
    elif former and former.must_notify:
        store.call(notifications.store_request, None)


def as_secret(stage: "PlannedStage") -> dict[str, str]:
    """Return the request as a secret variable, for a pod that cannot see the client's copy of the job folder."""
    settings = stage.plan.submission.settings
    if not (stage.backend.kind.is_mirrored and (settings.notify or settings.on_end)):
        return {}
    stored = stage.store.call(notifications.read_request)
    return {notifications.REQUEST_VARIABLE: os.fsdecode(files.dumps(stored._asdict())).strip()} if stored else {}


def is_under_way(status: Status) -> bool:
    """Tell whether a job has ended, and another process is still sending its message or running its --on-end."""
    is_in_on_end = "GPUHOP_STATE" in os.environ and os.environ.get("GPUHOP_JOB") == status.record.id
    if not (status.must_notify and status.has_ended) or is_in_on_end:
        return False
    return backends.connect(status.record.target).store(status.record).call(notifications.is_being_handled)


def announce_if_due(status: Status) -> None:
    """Announce the end of a job, if that is still to be done. A failure is only logged."""
    if not (status.must_notify and status.has_ended) or status.cause is Cause.RESULT_NOT_VISIBLE:
        return
    submission = (status.record.id, status.submission)
    if time.monotonic() < _next_tries.get(submission, 0.0):
        return
    store = backends.connect(status.record.target).store(status.record)
    try:
        if turn := store.call(notifications.take_turn_as_client, status.submission):
            _next_tries[submission] = time.monotonic() + _RETRY_SECONDS
            for problem in problems(_act(store, turn, status)):
                log.warning(f"job {status.record.id}: {problem}")
    except (GpuhopError, OSError) as error:
        log.warning(f"the end of job {status.record.id} could not be announced: {explain_any(error)}")


def problems(attempt: Attempt | None) -> list[str]:
    """Return a sentence for each thing that failed in an attempt."""
    found = []
    if attempt and attempt.error:
        found.append(
            f"its notification {'may not have arrived' if attempt.is_sent else 'was not sent'}: {attempt.error}"
        )
    if attempt and attempt.on_end_error:
        found.append(f"--on-end: {attempt.on_end_error}")
    return found


def _act(store: JobStore, turn: Turn, status: Status) -> Attempt:
    """Do what is left of the request, on the target or else from this machine, and record it."""
    from ..remote.notify import delivery, message

    (wanted, attempt), began = turn, time.monotonic()
    settings = parse_submission(store.document(paths.submission(status.submission))).settings
    if wanted.address and not (attempt.is_sent or attempt.is_given_up):
        secrets = [os.environ.get(name, "") for name in settings.secrets]
        text = store.call(message.compose, status.to_json(), status.cause, all(secrets)).without(secrets)
        failure = store.transport.call(delivery.send, wanted.address, text)
        if failure and not (failure.may_have_arrived or store.transport.is_local):
            failure = delivery.send(wanted.address, text)
        attempt = delivery.with_result(attempt, failure)
    if wanted.on_end and not attempt.has_run_on_end:
        attempt = attempt._replace(has_run_on_end=True)
        store.call(notifications.record, Turn(wanted, attempt))
        if backends.connect(status.record.target).kind.runs_pods:
            error: str | None = "it was not run, since the job has no pod any more"
        else:
            error = store.call(delivery.run_on_end, wanted.on_end, status.state, dict(settings.env), _ON_END_SECONDS)
        attempt = attempt._replace(on_end_error=error)
    attempt = attempt._replace(ended=attempt.began + time.monotonic() - began)  # By the target's clock.
    store.call(notifications.record, Turn(wanted, attempt))
    return attempt
