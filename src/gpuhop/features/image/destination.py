"""Who runs an image on a target, on what processors, and with which runtime."""

from typing import NamedTuple

from ...backends.base import Backend
from ...model.status import Record
from ...remote.containers import built_images
from ...remote.jobdir.spec import Job, Settings, Submission
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_RENTED = "amd64"


class Destination(NamedTuple):
    uid: int
    gid: int
    architectures: set[str]  # Empty where they cannot be learnt.


def architecture(text: str) -> str:
    """In Docker's words, from those or `uname -m`'s."""
    name = text.removeprefix("linux/").removesuffix("/v8")
    if not name.replace("_", "").isalnum():
        raise ValueError(f"'{text}' is not a platform. Write, for example, linux/amd64 or linux/arm64")
    return _ARCHITECTURES.get(name, name)


def describe(backend: Backend) -> Destination:
    target = backend.target
    if target.kind in ("runpod", "modal"):  # Their volumes are root's.
        return Destination(0, 0, {_RENTED})
    if backend.is_mirrored:
        return _of_kubernetes(backend)
    uid, gid, machine = backend.transport.call(built_images.identity)
    if target.kind == "runai":  # The login is no node, and without the flag the image's user decides.
        return Destination(uid, gid, set()) if target.settings.get("run_as_user", True) else Destination(0, 0, set())
    nodes = []
    if target.kind == "slurm":
        nodes = backend.transport.call(built_images.node_architectures, target.settings.get("partition"))
    return Destination(uid, gid, set(map(architecture, nodes or [machine])))


def _of_kubernetes(backend: Backend) -> Destination:
    """Read off the pod that a job would get, so that the target's `patch` counts."""
    from ...backends.kubernetes import kubectl, manifest

    target = backend.target
    job = Job("image", "image", "run", 0.0, 1, {}, ".")
    record = Record(job.id, job.name, job.kind, 0.0, 1, backend.transport.root(), target)
    pod = backend.plan(record, job, Submission(1, Settings())).placement[0]["spec"]["template"]["spec"]
    (container,) = (each for each in pod["containers"] if each["name"] == manifest.CONTAINER)
    user = {**pod.get("securityContext", {}), **container.get("securityContext", {})}
    selector = pod.get("nodeSelector", {})
    config = manifest.from_runai(target.settings) if target.kind == "runai" else target.settings
    nodes: list[Json] = []
    try:
        labels = ",".join(f"{key}={value}" for key, value in selector.items())
        nodes = kubectl.Kubectl(config, "Log in to the cluster again").json("get", "nodes", f"--selector={labels}")[
            "items"
        ]
    except GpuhopError as error:
        if "forbidden" not in str(error).lower():  # Few users may list nodes.
            raise
    resource = config.get("gpu_resource", "nvidia.com/gpu")
    with_gpus = [node for node in nodes if node["status"].get("allocatable", {}).get(resource, "0") != "0"]
    found = {node["status"]["nodeInfo"]["architecture"] for node in with_gpus or nodes}
    chosen = selector.get("kubernetes.io/arch")
    return Destination(user.get("runAsUser", 0), user.get("runAsGroup", 0), {chosen} if chosen else found)
