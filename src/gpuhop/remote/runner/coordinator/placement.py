"""This module decides where a start runs, and which variables every node is given."""

import contextlib
import os
import sys
from typing import Dict, List, Mapping, NamedTuple, Optional

from ...containers import own_gpus, runtime_commands
from ...containers.mounts import container_for
from ...containers.runtime_commands import Container
from ...gpus import pool
from ...jobdir import paths
from ...jobdir.spec import Job, Settings
from ...jobdir.starts import Start
from ...schedulers.base import Allocation
from ...system import link
from ...system.commands import run_command
from ...system.errors import GpuhopError
from ...system.rendezvous import RANK_VARIABLES
from ..agent import caches
from ..orphans import owner_name

_REMOVE_SECONDS = 30.0


class Placement(NamedTuple):
    """A placement is a start's nodes, its container and its variables."""

    runner: str  # The job's runner.pyz.
    allocation: Optional[Allocation]
    nodes: List[str]  # Empty for this host alone, which needs no launcher.
    container: Optional[Container]
    variables: Dict[str, str]
    pool: Optional[pool.Pool]  # The host's GPUs, for an agent in a container.
    step_prefix: Optional[List[str]] = None  # What starts the agents of all nodes at once, if they are to share a step.

    def on_node(self, node: int, command: List[str], container: Optional[Container]) -> List[str]:
        """Return what runs an agent's command on that node, or in the shared step."""
        launcher, shell = self.launch_prefix(node), []
        is_plugin = container is not None and container.runtime in runtime_commands.SRUN_PLUGINS
        if self.allocation and self.step_prefix:
            # An image may have no bash. On the host, dash would drop exported functions such as `module`.
            # A bash that descends from sshd reads ~/.bashrc unless it is told not to.
            shell = link.on_shared_link(self.allocation.node_variable, ["sh"] if is_plugin else ["bash", "--norc"])
            launcher = self.step_prefix
        if container and is_plugin:
            return [*container.command(launcher), *shell, *command]
        runtime = container.command([]) if container else []
        if runtime_commands.OWN_GPUS in runtime:
            runtime = [sys.executable, "-I", "-S", self.runner, "own-gpus", *runtime]
        return [*launcher, *shell, *runtime, *command]

    def launch_prefix(self, node: int) -> List[str]:
        """Return what goes before a command to run it on that node."""
        return self.allocation.launch_prefix(self.nodes[node]) if self.allocation and self.nodes else []

    def remove_containers(self) -> None:
        """Remove what is left of the start's containers."""
        if self.container is None:
            return
        runtime_commands.remove(self.container.runtime, [self.container.label])
        if self.allocation and self.container.name:
            remove = runtime_commands.removal_of_named(self.container.name)
            with contextlib.suppress(GpuhopError, OSError):
                launcher = self.allocation.step_prefix(self.nodes) or []
                run_command([*launcher, *remove], _REMOVE_SECONDS, env=self.launch_environment())

    def launch_environment(self, chosen: Mapping[str, str] = {}) -> Dict[str, str]:
        """Return the environment for the launcher or the container runtime. `chosen` is what the user has set."""
        env = dict(os.environ)
        if self.allocation:
            env.update({name: value for name, value in chosen.items() if self.allocation.is_for_launcher(name)})
            env = self.allocation.launch_environment(env)
        return self.container.host_environment(env) if self.container else env


def describe(
    start: Start, job: Job, settings: Settings, allocation: Optional[Allocation], exported: Mapping[str, str]
) -> Placement:
    """Return the start's placement. `exported` is what the target's setup changed on the host."""
    if job.script:  # It runs once, and reaches any other nodes by its own srun.
        count = 1
    elif settings.nodes:
        count = settings.nodes
    elif allocation and job.kind == "sweep":
        count = max(allocation.size(), 1)
    else:
        count = 1
    needs_launcher = count > 1 or settings.ranks_per_gpu or settings.container in runtime_commands.SRUN_PLUGINS
    nodes = allocation.nodes()[:count] if allocation and needs_launcher else []
    runner = f"{start.folder}/{paths.RUNNER}"
    if allocation:
        allocation = allocation.with_step_flags(settings.srun_args)
    own_caches = caches.chosen(os.environ)
    variables = {**own_caches, **{name: os.environ[name] for name in settings.secrets if name in os.environ}}
    variables.update({name: os.environ[name] for name in RANK_VARIABLES if name in os.environ and nodes})
    is_one_task = job.kind == "run" and count > 1 and not settings.ranks_per_gpu
    step_prefix = allocation.step_prefix(nodes) if allocation and is_one_task else None
    if not settings.image:
        return Placement(runner, allocation, nodes, None, variables, None, step_prefix)
    for name, value in exported.items():
        if not runtime_commands.HOST_ONLY.match(name) and not name.endswith("PATH"):
            variables.setdefault(name, value)
    found = None if settings.gpus == 0 or settings.slots else pool.discover(os.environ)
    if settings.model_caches == "home":  # They are mounted even if the rest of the home folder is not.
        for folder in caches.models_at_home():
            os.makedirs(folder, exist_ok=True)
    sees_models = settings.mount_home or settings.model_caches == "home"
    own_folders = [*own_caches.values(), *(caches.models_at_home() if sees_models else [])]
    own_folders = [path for path in own_folders if os.path.exists(path)]
    container = container_for(start.folder, job, settings, _gpu_kind(found, settings), own_folders)
    owner = owner_name(job.id, start.name)
    # Ranks are a step of their own, and get the container that --setup has changed only by its name.
    name = f"gpuhop-{owner}" if settings.ranks_per_gpu and settings.container == "pyxis" else ""
    container = container._replace(label=runtime_commands.start_label(owner), name=name, is_scheduled=bool(allocation))
    if runtime_commands.OWN_GPUS in container.command([]) and found:
        found = own_gpus.by_uuid(found)
    return Placement(runner, allocation, nodes, container, variables, None if count > 1 else found, step_prefix)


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
