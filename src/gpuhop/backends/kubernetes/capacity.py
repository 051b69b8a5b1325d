"""These functions report a cluster's GPUs, as far as the user may list its nodes and pods."""

from collections.abc import Mapping
from typing import Any

from ...remote.gpus import capacity
from ...remote.gpus.capacity import Capacity, Gpus, Holder, Node
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import Unreachable
from . import manifest
from .kubectl import Kubectl

_LIVE = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
_POOL_LABELS = ("runai/node-pool", "kai.scheduler/node-pool")


def cluster_capacity(kubectl: Kubectl, config: Mapping[str, Any]) -> Capacity:
    selector = ",".join(config.get("node_selector", []))
    nodes = _if_allowed(kubectl, "nodes", f"--selector={selector}")
    pods = _if_allowed(kubectl, "pods", "--all-namespaces", _LIVE)
    sees_all_pods = pods is not None
    if pods is None:
        pods = kubectl.json("get", "pods", _LIVE)["items"]
    return assess(nodes, pods, sees_all_pods, config)


def _if_allowed(kubectl: Kubectl, *what: str) -> list[Json] | None:
    """Return the items of a `kubectl get`, or None if the user is forbidden to list them."""
    try:
        return list(kubectl.json("get", *what)["items"])
    except GpuhopError as error:
        if isinstance(error, Unreachable) or "forbidden" not in str(error).lower():
            raise
    return None


def assess(nodes: list[Json] | None, pods: list[Json], sees_all_pods: bool, config: manifest.Config) -> Capacity:
    """Return the capacity that these nodes and pods imply.

    `nodes` is None if they cannot be listed. `sees_all_pods` says that `pods` covers every namespace.
    """
    resource = config.get("gpu_resource", "nvidia.com/gpu")
    held: dict[str, list[Holder]] = {}
    used: dict[str, int] = {}
    waiting = set()
    for pod in pods:
        metadata, whole = pod["metadata"], _whole_gpus(pod["spec"], resource)
        if not whole and not metadata.get("annotations", {}).keys() & {"gpu-fraction", "gpu-memory"}:
            continue
        if place := pod["spec"].get("nodeName"):
            # A GPU that is shared in fractions is held whole by a pod of the scheduler's.
            held.setdefault(place, []).append(Holder(metadata["namespace"], metadata["name"], whole or None))
            used[place] = used.get(place, 0) + whole
        else:
            waiting.add((metadata.get("ownerReferences") or [metadata])[0]["uid"])
    listed = []
    for node in (node for node in nodes or [] if _amount(node["status"].get("capacity"), resource)):
        name, labels, status = node["metadata"]["name"], node["metadata"].get("labels", {}), node["status"]
        obstacle = _obstacle(node, [*config.get("tolerations", []), resource])
        spare = max(_amount(status.get("allocatable"), resource) - used.get(name, 0), 0)
        free = spare if sees_all_pods else None
        if obstacle:
            free = 0
        gpus = Gpus(labels.get(manifest.PRODUCT_LABEL), free, _amount(status["capacity"], resource))
        pools = [labels[key] for key in _POOL_LABELS if key in labels]
        listed.append(Node(name, obstacle or "ready", [gpus], pools, held.get(name, [])))
    notes = []
    if not sees_all_pods:
        notes.append(f"you may list only your namespace's pods. Of its jobs, {len(waiting)} wait")
    found = capacity.of_nodes(listed, len(waiting) if sees_all_pods else None, notes)
    if nodes is None:
        holders = [holder for each in held.values() for holder in each]
        return found._replace(gpus=capacity.UNKNOWN, holders=holders, notes=["you may not list nodes", *notes])
    return found if listed else found._replace(notes=[f"no node that the target may use offers {resource}", *notes])


def _amount(resources: Json | None, resource: str) -> int:
    """Return the quantity of a resource as a number. Kubernetes writes 1000 as 1k."""
    text = str((resources or {}).get(resource, 0))
    number = text.rstrip("kKMGTPi")
    suffix = text.removeprefix(number)
    power = "KMGTP".index(suffix[0].upper()) + 1 if suffix else 0
    return int(float(number) * (1024 if "i" in suffix else 1000) ** power)


def _whole_gpus(spec: Json, resource: str) -> int:
    """Return how many whole GPUs a pod holds, counting its sidecars and init containers."""

    def count(container: Json) -> int:
        return _amount(container.get("resources", {}).get("limits"), resource)

    init_containers = spec.get("initContainers", [])
    sidecars = [each for each in init_containers if each.get("restartPolicy") == "Always"]
    return max([sum(map(count, [*spec["containers"], *sidecars])), *map(count, init_containers)])


def _obstacle(node: Json, tolerations: list[str]) -> str | None:
    """Return why a job cannot be scheduled on the node, or None if it can."""
    conditions = node["status"].get("conditions", [])
    if not any(each["type"] == "Ready" and each["status"] == "True" for each in conditions):
        return "not ready"
    if node["spec"].get("unschedulable"):
        return "cordoned"
    for taint in node["spec"].get("taints", []):
        key, effect = taint["key"], taint["effect"]
        spellings = {
            f"{key}{value}{tail}" for value in ("", f"={taint.get('value', '')}") for tail in ("", f":{effect}")
        }
        if effect != "PreferNoSchedule" and spellings.isdisjoint(tolerations):
            return f"tainted {key}"
    return None
