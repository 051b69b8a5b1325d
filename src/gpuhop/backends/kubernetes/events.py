"""These functions add to a pod's state what only the cluster's events show."""

import contextlib
import time

from ...remote.jobdir.result import Outcome
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ..pods.backend import PodState
from . import admission, states
from .kubectl import Kubectl

_SECONDS_BEFORE_EVENTS = 5.0


def start_fault(kubectl: Kubectl, pods: list[Json], place: Json, boot_time: float) -> states.StartFault | None:
    """Return what is known of a pod that fails to start, and keep in `place` since when it has."""
    failing = next(filter(states.has_start_fault, pods), None)
    if failing is None:
        place.pop("failing_since", None)
        return None
    seconds = time.time() - place.setdefault("failing_since", time.time())
    pulls = [event["message"] for event in _events(kubectl, failing) if "Failed to pull" in event.get("message", "")]
    return states.StartFault(seconds, boot_time, "".join(pulls[-1:]))


def with_last_event(kubectl: Kubectl, native: PodState, job: Json, pods: list[Json]) -> PodState:
    """Say why a job waits: a pod that was refused, an exceeded quota, a failed mount or a slow pull."""
    events = _events(kubectl, pods[-1] if pods else job) if states.age(job) > _SECONDS_BEFORE_EVENTS else []
    if not events:
        return native
    if refusal := admission.refusal_in_event(events[-1]):
        failure = Outcome("failed", f"the cluster refuses its pod: {refusal}")
        return native._replace(state="ended", reason=None, failure=failure, is_stuck=True, cause=None)
    return native._replace(reason=f"{native.reason}: {events[-1].get('message')}", cause=None)


def _events(kubectl: Kubectl, resource: Json) -> list[Json]:
    """Return the events of a Job or a pod, oldest first, or none if they cannot be read."""
    with contextlib.suppress(GpuhopError):
        selector = f"--field-selector=involvedObject.uid={resource['metadata']['uid']}"
        events = kubectl.json("get", "events", selector)["items"]
        return sorted(events, key=lambda event: event.get("lastTimestamp") or "")
    return []
