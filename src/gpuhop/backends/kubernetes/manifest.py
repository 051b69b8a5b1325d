"""These functions build the Kubernetes objects for a job.

The objects contain none of the user's text, since Kubernetes would expand `$(X)` in it.
"""

import base64
import math
import os
from collections.abc import Mapping
from typing import Any

from ...remote.jobdir.pod_spec import FIND_PYTHON, REQUEUE_EXIT, RESTARTS_VARIABLE, control_folder
from ...remote.jobdir.spec import Settings
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ..pods import request

CONTAINER = "gpuhop"
NAME_LABEL = "gpuhop/name"
PRODUCT_LABEL = "nvidia.com/gpu.product"
SECRET_PATH = "/gpuhop-order"
DEFAULT_ROOT = "/gpuhop"
SECONDS_TO_END = 20  # After the grace time, for the runner to write its result.

_KEEP_FINISHED_SECONDS = 7 * 86400
_SECONDS_TO_START = 1800  # The cluster counts the image's pull as running time.
_USER_IN_PLACE_OF_ROOT = 1000
_RUNAI_SCHEDULER = "runai-scheduler"
_WAIT_WHILE_IN_USE = """
import os, sys, time
born = time.time()
while time.time() - (os.path.getmtime(sys.argv[1]) if os.path.exists(sys.argv[1]) else born) < 90: time.sleep(1)
"""

Config = Mapping[str, Any]


def from_runai(config: Config) -> Config:
    """Translate a Run:ai target's config into Kubernetes settings.

    A Run:ai project is a namespace with a scheduler and a queue.
    """
    if "host" in config:
        raise GpuhopError("a runai target with a `host` needs a `root` there that its pods can mount")
    project = {"namespace": f"runai-{config['project']}", "queue": config["project"]} if "project" in config else {}
    return {**project, "scheduler": _RUNAI_SCHEDULER, **config}


def root(config: Config) -> str:
    return os.path.normpath(str(config.get("root", DEFAULT_ROOT)))


def target_mounts(config: Config) -> list[request.Mount]:
    """Return the mounts that every pod of the target gets, including its `volume` at the root."""
    typed = list(config.get("mounts", []))
    if "volume" in config:
        typed.append(f"{config['volume']}:{root(config)}")
    return request.mounts(typed)


def volume(config: Config) -> str | None:
    """Return the claim or the node's folder that holds the root, or None if the root is not persistent."""
    holders = [mount.source for mount in target_mounts(config) if mount.holds(root(config)) and not mount.is_read_only]
    if "root" in config and not holders:
        raise GpuhopError(f"the target's root, {root(config)}, must lie in one of its `mounts`, or on its `volume`")
    return holders[-1] if holders else None


def job(name: str, settings: Settings, config: Config, product: str | None, requeues: bool) -> Json:
    """Return the Job for one shard. With `requeues`, the cluster replaces a preempted pod."""
    nodes = settings.nodes or 1
    pod = _pod(
        request.image(settings, config), config, [f"{SECRET_PATH}/runner.pyz", "pod", f"{SECRET_PATH}/order"], settings
    )
    container = pod["containers"][0]
    _mount(pod, "order", {"secret": {"secretName": name}}, SECRET_PATH, is_read_only=True)
    _mount(pod, "shm", {"emptyDir": {"medium": "Memory"}}, "/dev/shm")
    if volume(config) is None:
        _mount(pod, "root", {"emptyDir": {}}, root(config))
    pod["terminationGracePeriodSeconds"] = math.ceil(settings.grace) + SECONDS_TO_END
    if settings.time:  # The runner enforces the limit. This is a fallback for when it cannot.
        slack = settings.grace + request.linger(config) + _SECONDS_TO_START
        slack += request.boot_time(config) if nodes > 1 else 0  # Its pods may wait that long for each other.
        pod["activeDeadlineSeconds"] = math.ceil(settings.time + slack)
    if product:
        pod["nodeSelector"] = {**pod.get("nodeSelector", {}), PRODUCT_LABEL: product}
    if settings.gpus and all(each["key"] != _gpu_resource(config) for each in pod.get("tolerations", [])):
        # GPU nodes often have this taint, and only an optional plugin tolerates it by itself.
        pod.setdefault("tolerations", []).append({"key": _gpu_resource(config), "operator": "Exists"})
    if nodes > 1:
        pod["subdomain"] = name
    metadata = _pod_metadata(name, config, settings)
    container["resources"] = _resources(settings, config)
    expected_codes = [0, REQUEUE_EXIT] if requeues else [0]
    rules = [
        {
            "action": "Count" if requeues else "FailJob",
            "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
        },
        {
            "action": "FailJob",
            "onExitCodes": {"containerName": CONTAINER, "operator": "NotIn", "values": expected_codes},
        },
    ]
    spec: Json = {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes}
    if requeues:
        count = "metadata.annotations['batch.kubernetes.io/job-index-failure-count']"
        container["env"] = [{"name": RESTARTS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": count}}}]
        spec["backoffLimitPerIndex"] = settings.max_requeues
    else:
        spec["backoffLimit"] = 0
    spec.update(podFailurePolicy={"rules": rules}, ttlSecondsAfterFinished=_KEEP_FINISHED_SECONDS)
    return _object("batch/v1", "Job", metadata, name, spec={**spec, "template": {"metadata": metadata, "spec": pod}})


def storage_pod(name: str, image: str, config: Config) -> Json:
    """Return the Job of a storage pod, which has no GPUs, mounts the storage, and ends once no client uses it."""
    pod = _pod(image, config, ["-c", _WAIT_WHILE_IN_USE, f"{control_folder(name)}/attended"], Settings())
    pod["terminationGracePeriodSeconds"] = 0
    # A namespace with a quota refuses a pod that names no resources.
    pod["containers"][0]["resources"] = {
        "requests": {"cpu": "100m", "memory": "256Mi"},
        "limits": {"cpu": "1", "memory": "1Gi"},
    }
    metadata = _pod_metadata(name, config, Settings())
    spec = {"backoffLimit": 0, "ttlSecondsAfterFinished": 0, "activeDeadlineSeconds": 86400}
    return _object("batch/v1", "Job", metadata, name, spec={**spec, "template": {"metadata": metadata, "spec": pod}})


def pod_of(job: Json) -> Json:
    """Return a pod such as the Job would make."""
    template = job["spec"]["template"]
    metadata = {**template["metadata"], "name": job["metadata"]["name"]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def secret(name: str, contents: Mapping[str, bytes]) -> Json:
    data = {key: base64.b64encode(value).decode() for key, value in contents.items()}
    return _object("v1", "Secret", {"labels": _labels(name)}, name, data=data, immutable=True)


def service(name: str) -> Json:
    """Return the headless Service that gives each of a task's pods a host name."""
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {NAME_LABEL: name}}
    return _object("v1", "Service", {"labels": _labels(name)}, name, spec=spec)


def owned_by(name: str, uid: str) -> Json:
    """Return the patch that makes a Job the owner of an object, so that the object is deleted with it."""
    return {"metadata": {"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}]}}


def _object(version: str, kind: str, metadata: Json, name: str, **rest: Any) -> Json:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": metadata["labels"]}, **rest}


def _labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "gpuhop", NAME_LABEL: name}


def _scheduler(config: Config) -> str | None:
    return config.get("scheduler") or ("kai-scheduler" if "queue" in config else None)


def _pod_metadata(name: str, config: Config, settings: Settings) -> Json:
    """Return the pod's labels and annotations, which name its queue, node pool and GPU fraction."""
    scheduler, labels = _scheduler(config) or "", _labels(name)
    prefix = "runai" if scheduler == _RUNAI_SCHEDULER else "kai.scheduler"
    pools = settings.node_pool or config.get("node_pools", [])
    if (pools or settings.gpu_fraction) and not scheduler.startswith(("kai", "runai")):
        option = "--node-pool" if pools else f"-g {settings.gpu_fraction:g}"
        raise GpuhopError(f"{option} needs KAI or Run:ai. Set the target's `scheduler` and `queue`")
    if len(pools) > 1:
        raise GpuhopError("through kubectl, a job can name only one node pool")
    if "queue" in config:
        labels[f"{prefix}/queue"] = config["queue"]
    if settings.is_shell and scheduler.startswith(("kai", "runai")):
        labels["priorityClassName"] = "build"  # Their class for interactive work, which is not preempted.
    if pools:
        labels[f"{prefix}/node-pool"] = pools[0]
    metadata: Json = {"labels": labels}
    if settings.gpu_fraction:
        metadata["annotations"] = {"gpu-fraction": f"{settings.gpu_fraction:g}"}
    return metadata


def _pod(image: str, config: Config, arguments: list[str], settings: Settings) -> Json:
    """Return the spec of a pod that runs the image's Python with these arguments."""
    container = {"name": CONTAINER, "image": image, "command": ["sh", "-c", FIND_PYTHON, "gpuhop", *arguments]}
    optional = {
        "schedulerName": _scheduler(config),
        "nodeSelector": dict(pair.split("=", 1) for pair in config.get("node_selector", [])),
        "tolerations": [_toleration(text) for text in config.get("tolerations", [])],
        "imagePullSecrets": [{"name": name} for name in config.get("pull_secrets", [])],
        "securityContext": {"runAsUser": os.getuid(), "runAsGroup": os.getgid()} if config.get("run_as_user") else None,
    }
    pod: Json = {"restartPolicy": "Never", "enableServiceLinks": False, "containers": [container]}
    pod.update({key: value for key, value in optional.items() if value})
    if config.get("restricted"):
        _restrict(pod)
    own = request.mounts(settings.mounts)
    for mount in own:
        if mount.holds(root(config)):
            raise GpuhopError(f"--mount at {mount.path} would hide the job's own folder. Mount it elsewhere")
    mounts = {mount.path: mount for mount in [*target_mounts(config), *own]}.values()
    sources = list(dict.fromkeys(mount.source for mount in mounts))
    for mount in mounts:
        is_folder = mount.source.startswith("/")
        source = (
            {"hostPath": {"path": mount.source}}
            if is_folder
            else {"persistentVolumeClaim": {"claimName": mount.source}}
        )
        _mount(pod, f"mount-{sources.index(mount.source)}", source, mount.path, mount.is_read_only)
    return pod


def _mount(pod: Json, name: str, source: Json, path: str, is_read_only: bool = False) -> None:
    """Add a volume and its mount to the pod, unless something is mounted at that path already."""
    mounts = pod["containers"][0].setdefault("volumeMounts", [])
    if all(mount["mountPath"] != path for mount in mounts):
        if all(mount["name"] != name for mount in mounts):
            pod.setdefault("volumes", []).append({"name": name, **source})
        entry: Json = {"name": name, "mountPath": path}
        if is_read_only:
            entry["readOnly"] = True
        mounts.append(entry)


def _resources(settings: Settings, config: Config) -> Json:
    limits = {"memory": f"{math.ceil(settings.mem / (1 << 20))}Mi"} if settings.mem else {}
    if settings.gpus and not settings.gpu_fraction:
        limits[_gpu_resource(config)] = str(settings.gpus)
    requests = dict(limits)
    if settings.cpus:
        requests["cpu"] = str(settings.cpus)
        if config.get("limit_cpus"):
            limits["cpu"] = str(settings.cpus)
    return {"limits": limits, "requests": requests}


def _gpu_resource(config: Config) -> str:
    return str(config.get("gpu_resource", "nvidia.com/gpu"))


def _restrict(pod: Json) -> None:
    """Make a pod meet Pod Security's restricted level. It runs with this user's ids, unless they are root's."""
    user = {"runAsUser": os.getuid() or _USER_IN_PLACE_OF_ROOT, "runAsGroup": os.getgid() or _USER_IN_PLACE_OF_ROOT}
    pod["securityContext"] = {**user, "runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    pod["containers"][0]["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def _toleration(text: str) -> Json:
    """Parse KEY[=VALUE][:EFFECT] into a toleration."""
    rest, _, effect = text.partition(":")
    key, equals, value = rest.partition("=")
    match = {"operator": "Equal", "value": value} if equals else {"operator": "Exists"}
    toleration = {"key": key, **match}
    if effect:
        toleration["effect"] = effect
    return toleration
