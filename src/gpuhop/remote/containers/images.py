"""These functions check a job's image and mounts, and pull the image, before any GPU is taken."""

import contextlib
import os
import re
import shlex
from typing import List, Mapping, NamedTuple, Optional

from ..jobdir import workspace
from ..jobdir.spec import Job, Settings
from ..system import conda, login, modules, wire
from ..system.commands import Completed, run_command
from ..system.errors import GpuhopError
from . import runtime_commands
from .mounts import container_for, image_file

PULL_FAILED = 88

_BY_SUFFIX = {".sif": "apptainer", ".simg": "apptainer", ".sqsh": "pyxis", ".squashfs": "pyxis", ".toml": "edf"}
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_PULL_SECONDS = 4 * 3600.0
_LIST_RUNTIMES = """
for name in apptainer singularity podman docker; do command -v $name >/dev/null && echo "found $name"; done
help=$(srun --help 2>/dev/null) || true
case $help in *--container-image*) echo found pyxis;; esac
case $help in *--environment=*) echo found edf;; esac
"""


def run_after_setup(
    setup: List[str], script: str, timeout: float, env: Optional[Mapping[str, str]] = None
) -> Completed:
    """Run a bash script after the target's setup, as the job will, since that may be what provides a runtime."""
    login.adopt()
    steps = modules.shell_functions(setup) + conda.shell_functions(setup)
    steps += "".join(f"eval {shlex.quote(command)}\n" for command in setup)
    return run_command(
        ["bash", "-c", f"set -e\n{steps}set +e\n{script}"], timeout, env=dict(env or os.environ, SHLVL="1")
    )


def runtimes(setup: List[str]) -> List[str]:
    """Return the container runtimes that this machine has, best first."""
    lines = run_after_setup(setup, _LIST_RUNTIMES, 120).out.replace("singularity", "apptainer").splitlines()
    return [name for name in ("edf", "apptainer", "pyxis", "docker", "podman") if f"found {name}" in lines]


class Resolved(NamedTuple):
    """This is the result of `resolve`."""

    settings: Settings  # With the runtime chosen, and paths made absolute.
    command: str  # What goes before a task to run it in the container.
    warnings: List[str]


@wire.endpoint
def resolve(folder: str, job: Job, settings: Settings) -> Resolved:
    """Check the job's image and mounts, and choose its container runtime."""

    assert settings.image
    host = os.uname().nodename
    image = login.expand(settings.image) if settings.image.startswith(("/", "~", "./", "../", "$")) else settings.image
    suffix = os.path.splitext(image)[1]
    if suffix in _BY_SUFFIX and "://" not in image:
        image = os.path.abspath(image)
    if image.startswith("/") and not os.path.exists(image):
        raise GpuhopError(f"the image {image} does not exist on {host}")
    runtime, warnings = _runtime_for(image, settings), []
    if settings.container == "edf" and runtime == "pyxis":
        warnings.append(f"{image} is no EDF, so it runs without the hooks that an EDF turns on, such as NCCL's")
    if runtime in runtime_commands.SRUN_PLUGINS and not (settings.is_scheduled or os.environ.get("SLURM_JOB_ID")):
        raise GpuhopError(f"{runtime} works only through Slurm. Use a slurm target, or another kind of image")
    if _BY_SUFFIX.get(suffix, runtime) != runtime or (runtime in runtime_commands.ENGINES and image.startswith("/")):
        raise GpuhopError(f"the target's container runtime is {runtime}, which cannot run {image}")
    if runtime in runtime_commands.ENGINES and settings.ranks_per_gpu:
        raise GpuhopError(f"--ranks-per-gpu does not work with {runtime}. Use Apptainer, Pyxis or an EDF")
    mounts = list(map(_absolute_mount, settings.mounts))
    missing = [
        f"--mount: {m.split(':')[0]} does not exist on {host}" for m in mounts if not os.path.exists(m.split(":")[0])
    ]
    if missing and not settings.is_scheduled:  # A cluster's nodes may have disks that its login node lacks.
        raise GpuhopError(missing[0])
    settings = settings._replace(image=_pinned(folder, image, runtime), container=runtime, mounts=mounts)
    container = container_for(folder, job, settings, "" if settings.gpus == 0 else "nvidia", [])
    for mount in container.mounts:
        if "," in mount or mount.count(":") > 2 or mount.split(":")[2:] not in ([], ["ro"]):
            raise GpuhopError(f"a container cannot mount a path that holds a comma or a colon: {mount}")
    command = container.command(["srun"] if runtime in runtime_commands.SRUN_PLUGINS else [])
    if _is_pulled_in_job(folder, settings):
        warnings.append(f"Apptainer cannot be run on {host}, so the job will pull its image while it holds its nodes")
    return Resolved(settings, " ".join(map(shlex.quote, command)), warnings + missing)


def _runtime_for(image: str, settings: Settings) -> str:
    """Return the runtime that the image's suffix calls for if the target has that, or else the target's own."""
    setup, own = list(settings.target_setup), settings.container
    wanted = _BY_SUFFIX.get(os.path.splitext(image)[1]) or ("apptainer" if os.path.isdir(image) and not own else None)
    if own == "edf" and not wanted and re.search(r"[/:#]", image) and not image.startswith("/"):
        wanted = "pyxis"  # A bare name is that of an EDF in ~/.edf.
    if wanted and (own in (None, wanted) or wanted in runtimes(setup)):
        return wanted
    return own or choose_runtime(setup, settings.is_scheduled)


def _is_pulled_in_job(folder: str, settings: Settings) -> bool:
    """Tell whether an image is still to be pulled by an Apptainer that only the nodes have."""
    return (
        settings.is_scheduled
        and is_missing(folder, settings)
        and "apptainer" not in runtimes(list(settings.target_setup))
    )


def is_missing(folder: str, settings: Settings) -> bool:
    """Tell whether the job runs in Apptainer, from a registry's image that has not been pulled."""
    return settings.container == "apptainer" and not os.path.exists(image_file(folder, settings.image or ""))


def pull_command(folder: str, image: str) -> str:
    """Return the bash with which a job pulls its own image. It exits with PULL_FAILED if it cannot."""
    path = image_file(folder, image)
    tmp = f"{path}.{os.urandom(4).hex()}.sif"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    pull_to_tmp = _file_script(workspace.root(folder), image, tmp, None)
    return f"({pull_to_tmp}) && mv {shlex.quote(tmp)} {shlex.quote(path)} || exit {PULL_FAILED}"


@wire.endpoint
def is_pulled(folder: str, settings: Settings) -> bool:
    """Tell whether the job can start without a call of `pull`."""

    image = settings.image or ""
    if settings.container == "apptainer":
        return not is_missing(folder, settings) or _is_pulled_in_job(folder, settings)
    if settings.container not in runtime_commands.ENGINES or settings.is_scheduled:
        return True  # Each node pulls for itself.
    inspect = f"{settings.container} image inspect {shlex.quote(runtime_commands.without_scheme(image))}"
    return not run_after_setup(list(settings.target_setup), inspect, 120).code


@wire.endpoint
def pull(folder: str, settings: Settings) -> None:
    """Pull the job's image.

    That is done here and not on a node, which may have no internet and would hold its GPUs meanwhile.
    """

    image, setup = settings.image or "", list(settings.target_setup)
    if settings.container in runtime_commands.ENGINES:
        pull_into_engine(settings.container, runtime_commands.without_scheme(image), setup)
    else:
        pull_into_file(workspace.root(folder), image, image_file(folder, image), setup)


def pull_into_engine(engine: str, image: str, setup: List[str]) -> None:
    _pull(image, f"{engine} pull {shlex.quote(image)}", setup)


def pull_into_file(root: str, image: str, path: str, setup: List[str], architecture: Optional[str] = None) -> None:
    """Pull an image into a .sif or a .sqsh, which gets its name only once it is complete.

    `architecture` is spelled as Docker spells it.
    """

    tmp = f"{path}.{os.urandom(4).hex()}{os.path.splitext(path)[1]}"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        _pull(image, _file_script(root, image, tmp, architecture), setup)
        os.replace(tmp, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(tmp)


def _file_script(root: str, image: str, path: str, architecture: Optional[str]) -> str:
    """Return the bash that pulls an image into a file, with the program that the file's suffix calls for."""
    machine = _MACHINES.get(architecture or "", architecture)
    is_foreign = machine not in (None, os.uname().machine)  # Older versions lack the flag.
    if path.endswith(".sqsh"):
        script = "enroot import"
        arguments = ["--arch", str(machine)] if is_foreign else []
        arguments += ["--output", path, f"docker://{runtime_commands.pyxis_name(image)}"]
    else:
        script = f"export APPTAINER_CACHEDIR=${{APPTAINER_CACHEDIR:-{shlex.quote(f'{root}/cache/apptainer')}}}\n"
        script += '"$(command -v apptainer || command -v singularity || echo apptainer)" pull'
        arguments = ["--arch", str(architecture)] if is_foreign else []
        arguments += [path, image if "://" in image else f"docker://{image}"]
    return " ".join([script, *map(shlex.quote, arguments)])


def _pull(image: str, script: str, setup: List[str]) -> None:
    completed = run_after_setup(setup, script, _PULL_SECONDS)
    if completed.code:
        raise GpuhopError(f"cannot pull {image} on {os.uname().nodename}:\n{completed.output[-1500:]}")


def _pinned(folder: str, image: str, runtime: str) -> str:
    """Return the build that an image's name leads to today, so that a later `image build` changes no job."""

    link = image_file(folder, image) if runtime == "apptainer" else image
    store = f"{workspace.root(folder)}/images"
    is_built = os.path.dirname(link) == store and os.path.islink(link) and os.path.exists(link)
    return os.path.join(store, os.readlink(link)) if is_built else image


def _absolute_mount(mount: str) -> str:
    source, destination, *flags = mount.split(":")
    source = login.expand(source)
    return ":".join([source, destination or source, *flags])


def choose_runtime(setup: List[str], is_scheduled: bool) -> str:
    """Return the best runtime that this machine has and the job can use, or raise if there is none."""
    found = [name for name in runtimes(setup) if name != "edf" and (is_scheduled or name != "pyxis")]
    if is_scheduled and "docker" in found and run_after_setup(setup, "docker info", 120).code:
        found.remove("docker")  # Many login nodes have only its client.
    if not found:
        raise GpuhopError(
            f"--image needs a container runtime, and none was found on {os.uname().nodename}. "
            "Set `container` for the target, and if a module provides it, `setup`"
        )
    return found[0]
