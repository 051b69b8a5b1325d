"""Where a start runs: its nodes, its container, and the variables that every node is given."""

import os
from typing import Dict, List, Mapping, NamedTuple, Optional

from ...containers import runtime_commands
from ...containers.runtime_commands import Container
from ...gpus import pool
from ...jobdir import paths, workspace
from ...jobdir.spec import Job, Settings
from ...jobdir.starts import Start
from ...schedulers.slurm import allocation
from ...system import files
from ...system.errors import GpuhopError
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
    nodes: List[str]  # Empty: this host alone, reached without srun.
    container: Optional[Container]
    variables: Dict[str, str]
    pool: Optional[pool.Pool]  # The host's GPUs, for an agent in a container.

    def step(self, node: int) -> List[str]:
        return allocation.step([self.nodes[node]]) + ["--mpi=none"] if self.nodes else []


def node_count(job: Job, settings: Settings) -> int:
    if settings.nodes:
        return settings.nodes
    return max(allocation.size(os.environ), 1) if job.kind == "sweep" else 1


def describe(start: Start, job: Job, settings: Settings, exported: Mapping[str, str]) -> Placement:
    """`exported` is what the target's setup changed on the host."""
    count = node_count(job, settings)
    needs_srun = count > 1 or settings.ranks_per_gpu or settings.container in runtime_commands.SRUN_PLUGINS
    nodes = allocation.node_names()[:count] if needs_srun else []
    caches = _caches(start.folder) if settings.caches or settings.image else {}
    variables = {**caches, **{name: os.environ[name] for name in settings.secrets if name in os.environ}}
    if not settings.image:
        return Placement(nodes, None, variables, None)
    for name, value in exported.items():
        if not runtime_commands.HOST_ONLY.match(name) and not name.endswith("PATH"):
            variables.setdefault(name, value)
    found = None if settings.gpus == 0 or settings.slots else pool.discover(os.environ)
    own_folders = [path for path in caches.values() if os.path.exists(path)]
    container = container_for(start.folder, job, settings, _gpu_kind(found, settings), own_folders)
    container = container._replace(label=runtime_commands.start_label(owner_name(job.id, start.name)))
    return Placement(nodes, container, variables, None if count > 1 else found)


def container_for(folder: str, job: Job, settings: Settings, gpus: str, more: List[str]) -> Container:
    assert settings.container and settings.image
    # /tmp holds the GPU claims and the MPS pipes.
    shared = ["/tmp", os.path.expanduser("~"), workspace.root(folder), *more]
    shared += [path for path in [os.environ.get("GPUHOP_LOCK_DIR")] if path and os.path.isdir(path)]
    shared += list(job.inputs) + ([] if job.snapshot or not os.path.isdir(job.workdir) else [job.workdir])
    taken = [mount.split(":")[1] for mount in settings.mounts]
    mounts: List[str] = []
    for path in sorted(set(shared) - {"/"}):
        if not any(f"{path}/".startswith(f"{outer}/") for outer in taken):
            taken.append(path)
            mounts.append(f"{path}:{path}")
    mounts += settings.mounts
    root = workspace.root(folder)
    for source, destination, *_ in (mount.split(":") for mount in settings.mounts):
        if f"{root}/".startswith(destination.rstrip("/") + "/"):
            if source != destination.rstrip("/"):
                raise GpuhopError(
                    f"--mount at {destination} would hide the job's own folder, in {root}. Mount it elsewhere"
                )
            # The job must be able to write there, even within a folder that is mounted read-only.
            mounts = [mount for mount in mounts if mount.split(":")[1] != root] + [f"{root}:{root}"]
    image = image_file(folder, settings.image) if settings.container == "apptainer" else settings.image
    return Container(settings.container, image, mounts, gpus)


def image_file(folder: str, image: str) -> str:
    """What Apptainer runs: the image itself, or the file that a registry image is pulled into."""
    if image.startswith("/"):
        return image
    import hashlib

    name = runtime_commands.without_scheme(image)
    readable = "".join(char if char.isalnum() else "-" for char in name.rpartition("/")[2])[:60]
    return f"{workspace.root(folder)}/images/{readable}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}.sif"


def load_secrets(start: Start, settings: Settings) -> None:
    if settings.secrets:
        try:
            os.environ.update(
                files.read_json(f"{start.folder}/{paths.secrets(start.submission, start.shard)}")["secrets"]
            )
        except FileNotFoundError:
            raise GpuhopError("its secrets are gone. `gpuhop resume` sends them again") from None


def _gpu_kind(found: Optional[pool.Pool], settings: Settings) -> str:
    if found is None or not (found.gpus or settings.gpus):
        return ""
    if found.variable != pool.CUDA:
        return "amd"
    # An engine refuses to start with GPUs that no driver backs.
    return (
        "" if settings.container in runtime_commands.ENGINES and not any(gpu.card for gpu in found.gpus) else "nvidia"
    )


def _caches(folder: str) -> Dict[str, str]:
    """Lasting caches under the target's root, unless the user has chosen others."""
    chosen = {name: os.environ[name] for name in [*_CACHES, "XDG_CACHE_HOME"] if os.environ.get(name)}
    left_alone = _FOLLOW_XDG if "XDG_CACHE_HOME" in chosen else ()
    caches = {name: f"{workspace.root(folder)}/cache/{sub}" for name, sub in _CACHES.items() if name not in left_alone}
    # Moving HF_HOME would otherwise hide the user's login.
    token = os.path.expanduser("~/.cache/huggingface/token")
    if "HF_HOME" in caches and "HF_HOME" not in chosen and os.path.exists(token):
        caches["HF_TOKEN_PATH"] = os.environ.get("HF_TOKEN_PATH", token)
    return {**caches, **chosen}
