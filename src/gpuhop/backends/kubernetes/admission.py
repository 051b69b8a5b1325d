"""The cluster accepts a Job whose pods it will refuse. This module finds such refusals, and their remedies."""

import re

from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import Unreachable
from . import manifest
from .kubectl import Kubectl

# An exceeded quota is not among them, since it passes when other pods end.
_REMEDIES = (
    (r"violates PodSecurity.*hostPath", "Mount a claim, and no folder of the node"),
    (r"violates PodSecurity", "Set the target's `restricted` to true"),
    (r"must specify .*limits\.cpu", "Set the target's `limit_cpus` to true, and give every job --cpus and --mem"),
    (r"must specify", "Give every job --cpus and --mem"),
    (r"(maximum|minimum) \S+ usage per|limit to request ratio", "Change --cpus or --mem to fit the namespace's limits"),
)
_BY_A_POLICY = re.compile(r"admission webhook .* denied the request|ValidatingAdmissionPolicy .* denied request")


def remedy(message: str) -> str | None:
    """Return what to do about a refusal that waiting will not change, or None for any other message."""
    return next((text for pattern, text in _REMEDIES if re.search(pattern, message)), None)


def refusal_in_event(event: Json) -> str | None:
    """Return why a Job can never make its pod, with the remedy, if its event says so."""
    message = event.get("message", "")
    if event.get("reason") != "FailedCreate":
        return None
    advice = "Meet the cluster's policy with the target's `patch`" if _BY_A_POLICY.search(message) else remedy(message)
    return f"{message}. {advice}" if advice else None


def try_pod(kubectl: Kubectl, job: Json) -> tuple[str, str] | None:
    """Return the cluster's words and the remedy, if it would refuse a Job's pod. Nothing is created.

    Any other error is left to the Job, since this user may not create pods, or a policy may forbid only bare ones.
    """
    try:
        kubectl.run("create", "--dry-run=server", "--filename=-", document=manifest.pod_of(job))
    except Unreachable:
        raise
    except GpuhopError as error:
        if advice := remedy(str(error)):
            return str(error), advice
    return None
