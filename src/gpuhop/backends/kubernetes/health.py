"""These are the steps of `target check` on Kubernetes."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ..base import CheckFailed, HealthCheck
from . import admission, manifest
from .kubectl import Kubectl

_PERMISSIONS = (
    *("create jobs", "delete jobs", "list jobs", "list pods", "create secrets", "patch secrets", "delete secrets"),
    *("get pods --subresource=log", "create pods --subresource=exec"),
)


def checks(
    kubectl: Kubectl, config: Mapping[str, Any], place: Callable[[], Mapping[str, Any]], first_job: Callable[[], Json]
) -> list[HealthCheck]:
    """Return the steps. `place` gives the context and the namespace, and `first_job` the Job to try."""

    def cluster() -> str:
        version, where = kubectl.json("version")["serverVersion"]["gitVersion"], place()
        return f"Kubernetes {version}, context {where.get('context', '-')}, namespace {where.get('namespace', '-')}"

    def permissions() -> str:
        if denied := [action for action in _PERMISSIONS if not _is_allowed(kubectl, action)]:
            raise GpuhopError(f"you may not: {', '.join(denied)}")
        but = "" if _is_allowed(kubectl, "create services") else ". You may not create services, which --nodes needs"
        return f"you may make Jobs and Secrets, and read and exec into pods{but}"

    def claims() -> str:
        for mount in manifest.target_mounts(config):
            if not mount.source.startswith("/"):
                kubectl.run("get", "persistentvolumeclaim", mount.source)
        if manifest.volume(config) is None:
            return "none, so only kept files outlast a pod"
        return f"job folders last, in {manifest.root(config)}"

    def accepted() -> str:
        job = first_job()
        kubectl.run("create", "--dry-run=server", "--filename=-", document=job)
        if refusal := admission.try_pod(kubectl, job):
            words, remedy = refusal
            raise CheckFailed(f"its pod would be refused. {words}", remedy)
        return "a Job with one GPU would be accepted"

    return [
        HealthCheck("cluster", cluster, "Check `context` and `kubeconfig`", is_required=True),
        HealthCheck("rights", permissions, "Check `namespace`, or ask the cluster's administrator"),
        HealthCheck("storage", claims, "Check `volume`, `mounts` and `root`"),
        HealthCheck("request", accepted, "Check `namespace`, `scheduler`, `queue` and `patch`"),
    ]


def _is_allowed(kubectl: Kubectl, action: str) -> bool:
    """Tell whether `kubectl auth can-i` allows an action."""
    with contextlib.suppress(GpuhopError):
        return kubectl.run("auth", "can-i", *action.split()).startswith("yes")
    return False
