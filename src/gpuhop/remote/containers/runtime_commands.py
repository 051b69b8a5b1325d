"""This module wraps a command in a container, or gives `srun` the flags that do."""

import contextlib
import os
import re
from typing import Dict, List, Mapping, NamedTuple, Sequence

from ..system.commands import run_command, which
from ..system.errors import GpuhopError

ENGINES = ("docker", "podman")
SRUN_PLUGINS = ("pyxis", "edf")
OWN_GPUS = "--gpus=device=$CUDA_VISIBLE_DEVICES"  # `own_gpus.py` fills it in, on the node.

# These variables describe the host's software, and would mislead the image's.
HOST_ONLY = re.compile(
    r"PYTHON(PATH|HOME|USERBASE|STARTUP)$|VIRTUAL_ENV|_?CONDA|BASH_(FUNC_|ENV$)|LD_PRELOAD$|CUDA_(HOME|PATH|ROOT)$"
    r"|(CC|CXX|FC|CPATH|LIBRARY_PATH|SSL_CERT_(FILE|DIR))$"
)
# An engine passes on only the variables that it is told to.
_FOR_ENGINES = ("SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPUHOP_LOCK_DIR", "HOME", "USER")


class Container(NamedTuple):
    """This describes a container: its runtime, image, mounts and GPUs."""

    runtime: str
    image: str
    mounts: Sequence[str]  # SRC:DST or SRC:DST:ro
    gpus: str  # "nvidia", "amd", or "" for none
    label: str = "gpuhop"
    name: str = ""  # Under Pyxis, the steps that give one name share one container.
    has_home: bool = True
    is_scheduled: bool = False  # Then Docker must be told which GPUs are the job's: see `own_gpus.py`.
    shares_namespace: bool = False  # Whether Apptainer's containers on a node share one user namespace, as MPI needs.
    defaults: Mapping[str, str] = {}  # Variables that give way to the image's own, where each task gets a container.

    def command(self, node: Sequence[str], more_labels: Sequence[str] = ()) -> List[str]:
        """Return what goes before a command to run it inside. `node` is the `srun` that reaches a node, if needed."""
        if self.runtime == "apptainer":
            return [*node, *self._apptainer()]
        if self.runtime in ENGINES:
            return [*node, *self._engine([self.label, *more_labels])]
        mounts = "--container-mounts=" + ",".join(self.mounts)
        if self.runtime == "edf":
            return [*node, f"--environment={self.image}", mounts]
        flags = [f"--container-image={pyxis_name(self.image)}", mounts]
        flags += ["--no-container-mount-home", "--no-container-remap-root", "--container-writable"]
        return [*node, *flags, f"--container-name={self.name}"] if self.name else [*node, *flags]

    def host_environment(self, environ: Mapping[str, str]) -> Dict[str, str]:
        """Return the environment in which to start the runtime, without the variables in HOST_ONLY."""
        env = {name: value for name, value in environ.items() if not HOST_ONLY.match(name)}
        if self.runtime in SRUN_PLUGINS:
            env = _without_library_path(env)
        if self.runtime == "pyxis" and self.gpus:  # Enroot adds the driver only when it sees these.
            env = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility", **env}
        return env

    def _apptainer(self) -> List[str]:
        gpus = {"nvidia": ["--nv"], "amd": ["--rocm"], "": []}[self.gpus]
        binds = [word for mount in self.mounts for word in ("--bind", mount)]
        flags = [*([] if self.has_home else ["--no-home"]), *(["--sharens"] if self.shares_namespace else [])]
        return [_apptainer_program(), "--quiet", "exec", *gpus, *flags, *binds, "--pwd", "/", self.image]

    def _engine(self, labels: Sequence[str]) -> List[str]:
        # The host's namespaces: its ports for torchrun, its /dev/shm for data loaders, its PIDs for nvidia-smi.
        argv = [self.runtime, "run", "--rm", "--interactive", "--entrypoint="]
        argv += [f"--{namespace}=host" for namespace in ("network", "pid", "uts")]
        # Podman cannot share the IPC namespace of a host that lacks /dev/mqueue.
        shares_ipc = self.runtime == "docker" or os.path.isdir("/dev/mqueue")
        argv += ["--ipc=host" if shares_ipc else "--volume=/dev/shm:/dev/shm"]
        if self.runtime == "podman":
            if os.getuid() != 0:
                argv.append("--userns=keep-id")
            argv.append("--security-opt=label=disable")
        else:
            argv += [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]
        if self.gpus == "amd":
            argv += ["--device=/dev/kfd", "--device=/dev/dri"]
        elif self.gpus and self.runtime == "docker":
            argv.append(OWN_GPUS if self.is_scheduled else "--gpus=all")
        elif self.gpus:
            argv.append("--device=nvidia.com/gpu=all")
        argv += [f"--label={label}" for label in labels] + [f"--env={name}" for name in _FOR_ENGINES]
        return argv + [f"--volume={mount}" for mount in self.mounts] + [without_scheme(self.image)]


def _without_library_path(env: Dict[str, str]) -> Dict[str, str]:
    """Remove LD_LIBRARY_PATH, which Pyxis would pass into the image, unless srun itself cannot start without it."""
    without = {name: value for name, value in env.items() if name != "LD_LIBRARY_PATH"}
    with contextlib.suppress(GpuhopError, OSError):
        if without != env and not run_command(["srun", "--version"], 60, env=without).code:
            return without
    return env


def _apptainer_program() -> str:
    return "singularity" if which("singularity") and not which("apptainer") else "apptainer"


def can_share_namespace() -> bool:
    """Tell whether this Apptainer has --sharens, which came with version 1.3."""
    try:
        return "--sharens" in run_command([_apptainer_program(), "exec", "--help"], 60).out
    except (GpuhopError, OSError):
        return False


def start_label(owner: str) -> str:
    """Return the label that every container of a start has."""
    return f"gpuhop.start={owner}"


def remove(runtime: str, labels: Sequence[str]) -> None:
    """Kill and remove the containers that have all of these labels.

    An engine's container outlives a client that was killed.
    """
    if runtime in ENGINES:
        with contextlib.suppress(GpuhopError, OSError):
            found = run_command(
                [runtime, "ps", "--all", "--quiet", *(f"--filter=label={label}" for label in labels)], 60
            )
            if found.out.split() and not found.code:
                run_command([runtime, "kill", *found.out.split()], 60)
                run_command([runtime, "rm", "--force", *found.out.split()], 60)


def removal_of_named(name: str) -> List[str]:
    """Return the command that removes a named Pyxis container from a node, where it would outlast the job.

    A site that limits names to one job has another prefix, and removes the container itself.
    """
    return ["sh", "-c", 'enroot remove --force "$0" 2>/dev/null; true', f"pyxis_{name}"]


def without_scheme(image: str) -> str:
    return image[len("docker://") :] if image.startswith("docker://") else image


def pyxis_name(image: str) -> str:
    """Return an image's name as Pyxis takes it.

    Before version 4, Enroot wants `#` between a registry and the image's path. It knows Docker Hub only as the
    registry that is left out.
    """
    name = re.sub(r"^docker\.io[/#]", "", without_scheme(image))
    registry, slash, path = name.partition("/")
    is_registry = slash and "#" not in name and re.search(r"\w[.:]\w|^localhost$", registry)
    return f"{registry}#{path}" if is_registry else name
