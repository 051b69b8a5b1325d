"""Turns a submission into a Kubernetes Job."""

import time
import uuid
from dataclasses import dataclass, field

ID_LABEL = "run.ai/workload-id"


@dataclass
class Mount:
    source: dict  # A Kubernetes volume, less its name.
    path: str
    read_only: bool = False


@dataclass
class Request:
    name: str
    project: str
    command_line: str
    image: str
    never_pull: bool
    replaces_entrypoint: bool
    working_dir: str | None
    large_shm: bool
    uid: int | None
    gid: int | None
    backoff_limit: int
    recreations_left: int  # How often the site will make the Job anew after it has failed.
    words: list[str] = field(default_factory=list)
    env: list[dict] = field(default_factory=list)
    mounts: list[Mount] = field(default_factory=list)
    kind: str = "Training"
    gpus: float = 0
    requests: dict = field(default_factory=dict)
    limits: dict = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    groups: list[int] | None = None
    restart_policy: str = "Never"
    grace_seconds: int | None = None
    keep_seconds: int | None = None
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    created: float = field(default_factory=time.time)


def from_secret(variable: str, secret: str, key: str) -> dict:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def job(request: Request) -> dict:
    is_fraction = 0 < request.gpus < 1
    metadata = {
        "labels": request.labels | {ID_LABEL: request.id, "project": request.project},
        "annotations": request.annotations | ({"gpu-fraction": f"{request.gpus:g}"} if is_fraction else {}),
    }
    spec = {
        "backoffLimit": request.backoff_limit,
        "podReplacementPolicy": "Failed",
        "ttlSecondsAfterFinished": request.keep_seconds,
        "template": {"metadata": metadata, "spec": _pod(request)},
    }
    manifest = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata | {"name": request.name}, "spec": spec}
    return _without_nulls(manifest)


def _pod(request: Request) -> dict:
    shm = [Mount({"emptyDir": {"medium": "Memory"}}, "/dev/shm")] if request.large_shm else []
    mounts = {f"volume-{index}": mount for index, mount in enumerate(request.mounts + shm)}
    container = {
        "name": request.name,
        "image": request.image,
        "imagePullPolicy": "Never" if request.never_pull else "IfNotPresent",  # There is no registry for Always.
        "command" if request.replaces_entrypoint else "args": request.words,
        "workingDir": request.working_dir,
        "env": request.env,
        "resources": {
            "requests": request.requests,
            "limits": request.limits | {"nvidia.com/gpu": int(request.gpus) or None},
        },
        "volumeMounts": [
            {"name": name, "mountPath": mount.path, "readOnly": mount.read_only} for name, mount in mounts.items()
        ],
    }
    return {
        "restartPolicy": request.restart_policy,
        "terminationGracePeriodSeconds": request.grace_seconds,
        "securityContext": {"runAsUser": request.uid, "runAsGroup": request.gid, "supplementalGroups": request.groups},
        "containers": [container],
        "volumes": [{"name": name} | mount.source for name, mount in mounts.items()],
    }


def _without_nulls(value):
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
