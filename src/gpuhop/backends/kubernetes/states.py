"""These functions derive a shard's `PodState` from its Kubernetes Job and pods."""

import time
from datetime import datetime
from typing import NamedTuple

from ...remote.jobdir.pod_spec import GAVE_UP, NO_PYTHON_EXIT, REQUEUE_EXIT
from ...remote.jobdir.result import Outcome
from ...remote.system import formatting
from ...remote.system.causes import Cause
from ...remote.system.files import Json
from ..pods.backend import PodState
from ..pods.request import NO_PYTHON, is_lasting_pull_error
from .manifest import CONTAINER

_FATAL_REASONS = ("InvalidImageName", "ErrImageNeverPull")
_PULL_FAULTS = ("ErrImagePull", "ImagePullBackOff", "CreateContainerConfigError", "CreateContainerError")
_SECONDS_TO_MAKE_A_CONTAINER = 20.0


class StartFault(NamedTuple):
    """This is what is known of a pod's failing to start, which may pass."""

    seconds: float  # For how long it has been failing.
    most_seconds: float  # How long a pull may go on failing.
    events: str = ""  # They keep the registry's words, which a pod in back-off may no longer show.


def pod_state(job: Json, pods: list[Json], start_fault: StartFault | None) -> PodState:
    """Return the state of a Job. Its `detail` holds the pods that have started, by name, with node 0's last."""
    name = job["metadata"]["name"]
    pods = sorted(pods, key=lambda pod: (-_node(pod), pod["metadata"]["creationTimestamp"]))
    started = {pod["metadata"]["name"]: pod for pod in pods if _state(pod).keys() & {"running", "terminated"}}
    live = [pod for pod in pods if pod["status"].get("phase") not in ("Succeeded", "Failed")]
    status = job.get("status", {})
    conditions = {each["type"]: each for each in status.get("conditions", []) if each["status"] == "True"}
    failed = conditions.get("Failed") or conditions.get("FailureTarget")
    if (failed or conditions.keys() & {"Complete", "SuccessCriteriaMet"}) and not any(map(is_running, live)):
        failure = _failure(failed, pods) if failed else None
        return PodState(name, "ended", None, failure, bool(started) or not pods, started)
    for pod in live:
        if fault := _start_failure(pod, start_fault):
            return PodState(name, "ended", None, fault, len(pods) > len(live), started, is_stuck=True)
    held = [pod for pod in live if _is_held_by_a_sidecar(pod)]
    if held and (len(held) == len(live) or any(_state(pod)["terminated"].get("exitCode") for pod in held)):
        return PodState(name, "ended", None, _failure({}, held), True, started, is_stuck=True)
    waiting = [pod for pod in live if not _state(pod).keys() & {"running", "terminated"}]
    if not waiting and (live or (pods and not _is_to_be_replaced(job, pods[-1]))):
        return PodState(name, "running", None, None, True, started)
    again = "requeued; " if status.get("failed") or len(pods) > len(live) else ""
    if waiting:
        reason, cause = _why_waiting(waiting[0])
    elif job["spec"].get("suspend"):
        reason, cause = "the Job is suspended", None
    else:
        reason, cause = "the cluster has made no pod for it yet", Cause.STARTING
    if again and cause is Cause.STARTING:  # A requeue is worth showing, which a first start is not.
        cause = None
    return PodState(name, "queued", again + reason, None, bool(started or again), started, cause=cause)


def is_running(pod: Json) -> bool:
    return "running" in _state(pod)


def age(resource: Json) -> float:
    """Return the seconds since a Job or a pod was created."""
    return time.time() - datetime.fromisoformat(resource["metadata"]["creationTimestamp"]).timestamp()


def _is_to_be_replaced(job: Json, pod: Json) -> bool:
    """Tell whether the Job will replace a pod that asked for a requeue or was evicted."""
    is_requeued = _state(pod).get("terminated", {}).get("exitCode") == REQUEUE_EXIT or _disruption(pod)
    return bool(job["spec"].get("backoffLimitPerIndex") and is_requeued)


def _node(pod: Json) -> int:
    """Return the pod's node number within its job."""
    return int(pod["metadata"].get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0))


def _state(pod: Json) -> Json:
    """Return the state of gpuhop's container in the pod, or an empty dict."""
    statuses = pod["status"].get("containerStatuses", [])
    return next((each.get("state", {}) for each in statuses if each["name"] == CONTAINER), {})


def _is_held_by_a_sidecar(pod: Json) -> bool:
    """Tell whether gpuhop's container has ended, and one that the cluster added keeps the pod and its GPUs."""
    states = [each.get("state", {}) for each in pod["status"].get("containerStatuses", [])]
    return "terminated" in _state(pod) and any("terminated" not in state for state in states)


def _disruption(pod: Json) -> str | None:
    """Return why the pod was evicted or preempted, or None if it was not."""
    if pod["status"].get("reason") == "Evicted":
        return str(pod["status"].get("message", "evicted")).strip()
    found = (
        c for c in pod["status"].get("conditions", []) if c["type"] == "DisruptionTarget" and c["status"] == "True"
    )
    return next((c.get("message") or c.get("reason", "evicted") for c in found), None)


def has_start_fault(pod: Json) -> bool:
    """Tell whether the pod is failing to pull its image or to create its container."""
    return _state(pod).get("waiting", {}).get("reason") in _PULL_FAULTS


def _start_failure(pod: Json, fault: StartFault | None) -> Outcome | None:
    """Return the failure of a pod that will never start, or None. Such a pod would hold its GPUs for ever."""
    waiting = _state(pod).get("waiting", {})
    reason, message = waiting.get("reason"), waiting.get("message", "")
    is_overdue = False
    if fault and reason in _PULL_FAULTS:
        is_overdue = fault.seconds > (fault.most_seconds if "Image" in reason else _SECONDS_TO_MAKE_A_CONTAINER)
        if is_lasting_pull_error(fault.events) and not is_lasting_pull_error(message):
            message = fault.events
    if reason in _FATAL_REASONS or (reason in _PULL_FAULTS and (is_overdue or is_lasting_pull_error(message))):
        if "Image" in reason:
            return Outcome("failed", f"its image cannot be pulled ({reason}): {message}", Cause.IMAGE_PULL)
        return Outcome("failed", f"its container cannot be made ({reason}): {message}")
    return None


def _why_waiting(pod: Json) -> tuple[str, Cause | None]:
    """Return the reason and the cause for a pod that does not run yet."""
    for condition in pod["status"].get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return f"it cannot be placed yet: {condition.get('message') or condition.get('reason')}", None
    waiting = _state(pod).get("waiting", {})
    if waiting.get("message"):
        return f"{waiting['reason']}: {waiting['message']}", None
    if pod["spec"].get("nodeName"):
        return "its pod is starting", Cause.STARTING
    return f"waiting for {pod['spec'].get('schedulerName')} to place it", None


def _failure(condition: Json, pods: list[Json]) -> Outcome | None:
    """Return why a failed Job failed, or None if the runner's own result explains it better."""
    message = condition.get("message", "")
    if "DeadlineExceeded" in (condition.get("reason"), *(pod["status"].get("reason") for pod in pods)):
        return Outcome("timeout", "Kubernetes ended it at its deadline")
    newest = {_node(pod): pod for pod in pods}
    blamed = [pod for pod in pods if f"/{pod['metadata']['name']} " in message] or list(newest.values())
    for pod in blamed:
        ended = _state(pod).get("terminated", {})
        code = ended.get("exitCode")
        if ended.get("message", "").startswith(GAVE_UP):
            advice = "Ask for fewer nodes, or raise the target's `boot_time`"
            return Outcome("failed", f"{ended['message'].removeprefix(GAVE_UP)}. {advice}")
        if ended.get("reason") == "OOMKilled":
            return Outcome("oom", formatting.OUT_OF_MEMORY, exit_code=code)
        if why := _disruption(pod):
            return Outcome("preempted", f"its pod was evicted: {why}")
        if ended.get("reason") in ("StartError", "ContainerCannotRun"):
            return Outcome("failed", f"its container could not start: {ended.get('message', '').strip()}")
        if pod["status"].get("reason"):
            return Outcome("failed", f"its node refused it ({pod['status']['reason']}): {pod['status'].get('message')}")
        if code and _node(pod):
            return Outcome("failed", f"{formatting.exit_code(code)} on node {_node(pod)}", exit_code=code)
        if code == NO_PYTHON_EXIT:
            return Outcome("failed", NO_PYTHON)
    return Outcome("preempted", "its pod was evicted") if "DisruptionTarget" in message else None
