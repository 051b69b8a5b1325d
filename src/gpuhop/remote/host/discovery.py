"""Find out what a machine offers, and check that jobs can run on it."""

import contextlib
import os
import re
import sys
from typing import List, NamedTuple, Optional, Sequence

from .. import schedulers
from ..containers import images
from ..gpus import nvidia, pool
from ..schedulers.base import Config
from ..schedulers.site import Site
from ..system import files, login, wire
from ..system.commands import which
from ..system.errors import GpuhopError

_SHARED_TYPES = re.compile(r"nfs|lustre|gpfs|beegfs|ceph|weka|panfs|cifs|fuse\.(gluster|daos|quobyte)")


class NoToolkit(GpuhopError):
    """A container engine runs, but cannot pass on the machine's GPUs."""


class Folder(NamedTuple):
    """This is a folder that could hold a target's root."""

    path: str
    is_home: bool
    free: int  # In bytes.
    rank: int  # The highest suits best.


class Machine(NamedTuple):
    """This is what `target add` has found on a machine."""

    host: str
    python: str
    scheduler: Optional[str]
    runtimes: List[str]  # For containers, the best first.
    folders: List[Folder]  # The best first.
    site: Optional[Site]  # Where there is a scheduler.
    gpus: Optional[str]  # Where there is none.


@wire.endpoint
def discover(scheduler_names: Sequence[str], config: Config) -> Machine:
    """Describe this machine, and the first of those schedulers that it has."""
    login.adopt()
    path = login.environment().get("PATH", "")
    known = (schedulers.load(name, config) for name in scheduler_names)
    installed = (each for each in known if which(each.submit_command, path))
    scheduler = next(installed, None)
    gpus = None
    if scheduler is None:
        with contextlib.suppress(GpuhopError):  # `target check` tells of a broken driver.
            gpus = describe_gpus()
    return Machine(
        host=os.uname().nodename,
        python=describe_python(),
        scheduler=scheduler.name if scheduler else None,
        runtimes=images.runtimes([]),
        folders=_candidate_folders(must_be_shared=scheduler is not None),
        site=scheduler.describe_site() if scheduler else None,
        gpus=gpus,
    )


@wire.endpoint
def describe_python() -> str:
    return f"{sys.executable} ({'.'.join(map(str, sys.version_info[:3]))})"


@wire.endpoint
def describe_gpus() -> str:
    login.adopt()
    names = [gpu.name or "GPU" for gpu in pool.discover(os.environ).gpus]
    return ", ".join(f"{names.count(name)} x {name}" for name in sorted(set(names))) or "none"


@wire.endpoint
def check_root(root: str) -> int:
    """Check that files can be written under the root, and return its free bytes."""
    os.makedirs(root, exist_ok=True)
    probe = f"{root}/.probe-{os.getpid()}"
    files.write_atomically(probe, os.urandom(65536))
    os.unlink(probe)
    return _free_bytes(root)


@wire.endpoint
def check_setup(setup: List[str]) -> str:
    """Run a target's setup commands, and raise GpuhopError if they fail."""
    done = images.run_after_setup(setup, "true", 300)
    if done.code:
        raise GpuhopError(done.output)
    return "runs"


@wire.endpoint
def check_runtime(setup: List[str], runtime: str) -> str:
    """Raise GpuhopError unless the container runtime is available after the target's setup."""
    if runtime not in images.runtimes(setup):
        raise GpuhopError(f"{runtime} was not found")
    if runtime in ("docker", "podman"):
        done = images.run_after_setup(setup, f"{runtime} info >/dev/null", 120)
        if done.code:
            raise GpuhopError(done.output)
        if pool.discover(os.environ).variable == pool.CUDA and nvidia.cards() and not _has_toolkit(setup, runtime):
            raise NoToolkit(f"{runtime} cannot give a container the GPUs, since NVIDIA's Container Toolkit is missing")
    return runtime


def _has_toolkit(setup: List[str], engine: str) -> bool:
    """Tell whether an engine can honour the flag with which `runtime_commands` asks it for NVIDIA's GPUs."""
    has_spec = "grep -qs nvidia.com/gpu /etc/cdi/* /var/run/cdi/*"
    has_hook = "command -v nvidia-container-runtime-hook || command -v nvidia-cdi-hook"
    has_runtime = "docker info --format '{{json .Runtimes}}' | grep -q nvidia"
    script = has_spec if engine == "podman" else f"{has_hook} || {has_runtime}"
    return not images.run_after_setup(setup, script, 120).code


def _candidate_folders(must_be_shared: bool) -> List[Folder]:
    """Return the folders that could hold a root, the best first. Home wins unless another has twice its space."""
    home, user, env = os.path.expanduser("~"), login.user(), login.environment()
    named = [env[name] for name in ("SCRATCH", "PSCRATCH", "WORK") if env.get(name)]
    usual = [f"{top}/{user}" for top in ("/scratch", "/scratch/users", "/work", "/data", "/lustre", "/raid")]
    found = [Folder(home, True, _free_bytes(home), 2 * _free_bytes(home))]
    for path in dict.fromkeys(named + usual + [f"{home}/scratch"]):
        if os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK):
            is_shared = os.stat(path).st_dev == os.stat(home).st_dev or _SHARED_TYPES.match(_file_system(path) or "")
            if is_shared or not must_be_shared:
                # What the site names as scratch is meant for this, and a home's quota does not show as space.
                free = _free_bytes(path)
                found.append(Folder(path, False, free, 100 * free if path in named else free))
    return sorted(found, key=lambda folder: -folder.rank)


def _free_bytes(path: str) -> int:
    usage = os.statvfs(path)
    return usage.f_bavail * usage.f_frsize


def _file_system(path: str) -> Optional[str]:
    """Return the type of the file system that holds a path, if that is known."""
    with contextlib.suppress(OSError, ValueError):
        rows = [line.split() for line in os.fsdecode(files.read_bytes("/proc/self/mounts")).splitlines()]
        above = [row for row in reversed(rows) if f"{os.path.realpath(path)}/".startswith(row[1].rstrip("/") + "/")]
        return max(above, key=lambda row: len(row[1]))[2]
    return None
