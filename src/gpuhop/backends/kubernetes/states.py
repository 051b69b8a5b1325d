"""These functions derive a shard's `PodState` from its Kubernetes Job and pods."""

import re
import time
from datetime import datetime

from ...remote.jobdir.pod_spec import NO_PYTHON_EXIT, REQUEUE_EXIT
from ...remote.jobdir.result import Outcome
from ...remote.system import formatting
from ...remote.system.causes import Cause
from ...remote.system.files import Json
from ..pods.backend import PodState
from ..pods.request import NO_PYTHON
from .manifest import CONTAINER

_FATAL_REASONS = ("InvalidImageName", "ErrImageNeverPull")
_PULL_FAULTS = ("ErrImagePull", "ImagePullBackOff", "CreateContainerConfigError", "CreateContainerError")
_PERMANENT_PULL_ERROR = re.compile(
    r"not found|denied|unauthorized|manifest unknown|does not exist|no match for platform", re.I
)
_PULL_TIMEOUT_SECONDS = 20.0


def pod_state(job: Json, pods: list[Json], failing_since: float | None) -> PodState:
    """Return the state of a Job. Its `detail` holds the pods that have started, by name, with node 0's last.

    `failing_since` is when a pod was first seen unable to start, which may be temporary.
    """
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
        if fault := _start_fault(pod, failing_since):
            return PodState(name, "ended", None, fault, len(pods) > len(live), started, is_stuck=True)
    waiting = [pod for pod in live if not is_running(pod)]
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


def _start_fault(pod: Json, failing_since: float | None) -> Outcome | None:
    """Return the failure of a pod that will never start, or None. Such a pod would hold its GPUs for ever."""
    waiting = _state(pod).get("waiting", {})
    reason, message = waiting.get("reason"), waiting.get("message", "")
    is_overdue = failing_since and time.time() - failing_since > _PULL_TIMEOUT_SECONDS
    if reason in _FATAL_REASONS or (reason in _PULL_FAULTS and (is_overdue or _PERMANENT_PULL_ERROR.search(message))):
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
