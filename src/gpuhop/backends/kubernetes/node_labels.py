"""These functions read from a cluster's nodes which GPUs and processors a pod can get."""

from ...remote.gpus import gpu_names
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import Unreachable
from . import manifest
from .kubectl import Kubectl


def product(kubectl: Kubectl, wanted: str) -> str:
    """Return the value of the nodes' GPU product label that matches the requested GPU type."""
    try:
        nodes = kubectl.json("get", "nodes")["items"]
    except Unreachable:
        raise
    except GpuhopError:  # Few users may list nodes.
        return wanted
    known = {node["metadata"].get("labels", {}).get(manifest.PRODUCT_LABEL) for node in nodes} - {None}
    fits = [wanted] if wanted in known else gpu_names.matching(wanted, known)
    if len(fits) == 1:
        return fits[0]
    if fits:
        raise GpuhopError(f"the GPU type '{wanted}' is ambiguous: it fits {', '.join(fits)}. Give more of the name")
    have = f"The nodes have: {', '.join(sorted(known))}" if known else f"No node has the label {manifest.PRODUCT_LABEL}"
    raise GpuhopError(f"no GPU is of type '{wanted}'. {have}. Or choose nodes with the target's `node_selector`")


def architectures(kubectl: Kubectl, selector: dict[str, str], gpu_resource: str) -> list[str]:
    """Return the architectures of the nodes that fit a selector, and only of those with GPUs if there are any."""
    nodes: list[Json] = []
    try:
        labels = ",".join(f"{key}={value}" for key, value in selector.items())
        nodes = kubectl.json("get", "nodes", f"--selector={labels}")["items"]
    except GpuhopError as error:
        if "forbidden" not in str(error).lower():  # Few users may list nodes.
            raise
    with_gpus = [node for node in nodes if node["status"].get("allocatable", {}).get(gpu_resource, "0") != "0"]
    found = [node["status"]["nodeInfo"]["architecture"] for node in with_gpus or nodes]
    chosen = selector.get("kubernetes.io/arch")
    return [chosen] if chosen else found
