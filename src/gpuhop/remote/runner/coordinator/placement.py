"""This module decides where a start runs, and which variables every node is given."""

import os
from typing import Dict, List, Mapping, NamedTuple, Optional

from ...containers import runtime_commands
from ...containers.mounts import container_for
from ...containers.runtime_commands import Container
from ...gpus import pool
from ...jobdir import workspace
from ...jobdir.spec import Job, Settings
from ...jobdir.starts import Start
from ...schedulers.base import Allocation
from ..orphans import owner_name

_CACHES = {
    "UV_CACHE_DIR": "uv",
    "UV_PYTHON_INSTALL_DIR": "uv-python",
    "PIP_CACHE_DIR": "pip",
    "HF_HOME": "huggingface",
    "TORCH_HOME": "torch",
    "TORCH_EXTENSIONS_DIR": "torch-extensions",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "CUDA_CACHE_PATH": "cuda",
}
_FOLLOW_XDG = ("UV_CACHE_DIR", "PIP_CACHE_DIR", "HF_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR")


class Placement(NamedTuple):
    """A placement is a start's nodes, its container and its variables."""

    allocation: Optional[Allocation]
    nodes: List[str]  # Empty for this host alone, which needs no launcher.
    container: Optional[Container]
    variables: Dict[str, str]
    pool: Optional[pool.Pool]  # The host's GPUs, for an agent in a container.

    def launch_prefix(self, node: int) -> List[str]:
        """Return what goes before a command to run it on that node."""
        return self.allocation.launch_prefix(self.nodes[node]) if self.allocation and self.nodes else []

    def launch_environment(self) -> Dict[str, str]:
        """Return the environment for the launcher or the container runtime."""
        env = self.allocation.launch_environment(os.environ) if self.allocation else dict(os.environ)
        return self.container.host_environment(env) if self.container else env


def describe(
    start: Start, job: Job, settings: Settings, allocation: Optional[Allocation], exported: Mapping[str, str]
) -> Placement:
    """Return the start's placement. `exported` is what the target's setup changed on the host."""
    if settings.nodes:
        count = settings.nodes
    elif allocation and job.kind == "sweep":
        count = max(allocation.size(), 1)
    else:
        count = 1
    needs_launcher = count > 1 or settings.ranks_per_gpu or settings.container in runtime_commands.SRUN_PLUGINS
    nodes = allocation.nodes()[:count] if allocation and needs_launcher else []
    caches = _caches(start.folder) if settings.caches or settings.image else {}
    variables = {**caches, **{name: os.environ[name] for name in settings.secrets if name in os.environ}}
    if not settings.image:
        return Placement(allocation, nodes, None, variables, None)
    for name, value in exported.items():
        if not runtime_commands.HOST_ONLY.match(name) and not name.endswith("PATH"):
            variables.setdefault(name, value)
    found = None if settings.gpus == 0 or settings.slots else pool.discover(os.environ)
    own_folders = [path for path in caches.values() if os.path.exists(path)]
    container = container_for(start.folder, job, settings, _gpu_kind(found, settings), own_folders)
    container = container._replace(label=runtime_commands.start_label(owner_name(job.id, start.name)))
    return Placement(allocation, nodes, container, variables, None if count > 1 else found)


def _gpu_kind(found: Optional[pool.Pool], settings: Settings) -> str:
    """Return the kind of GPU that the container is given: "nvidia", "amd", or "" for none."""
    if found is None or not (found.gpus or settings.gpus):
        return ""
    if found.variable != pool.CUDA:
        return "amd"
    # An engine refuses to start with GPUs that no driver backs.
    if settings.container in runtime_commands.ENGINES and not any(gpu.card for gpu in found.gpus):
        return ""
    return "nvidia"


def _caches(folder: str) -> Dict[str, str]:
    """Return the variables that put persistent caches under the target's root, unless the user has chosen others."""
    chosen = {name: os.environ[name] for name in [*_CACHES, "XDG_CACHE_HOME"] if os.environ.get(name)}
    left_alone = _FOLLOW_XDG if "XDG_CACHE_HOME" in chosen else ()
    caches = {name: f"{workspace.root(folder)}/cache/{sub}" for name, sub in _CACHES.items() if name not in left_alone}
    # Moving HF_HOME would otherwise hide the user's login.
    token = os.path.expanduser("~/.cache/huggingface/token")
    if "HF_HOME" in caches and "HF_HOME" not in chosen and os.path.exists(token):
        caches["HF_TOKEN_PATH"] = os.environ.get("HF_TOKEN_PATH", token)
    return {**caches, **chosen}
