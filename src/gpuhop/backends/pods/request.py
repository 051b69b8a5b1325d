"""These functions work out what a job asks of a pod, on any service."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...remote.jobdir.spec import Job, Settings
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError

DEFAULT_IMAGE = "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-devel"  # The runtime image has no C compiler for Triton.
NO_PYTHON = "the image has no Python 3.6 or later, which the runner needs. Choose another with --image"

# A job that began with an earlier release's default image keeps it, in place of the one that has replaced it.
_REPLACED_DEFAULTS = {
    "pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime": DEFAULT_IMAGE,
    "runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404": "runpod/pytorch:1.0.3-cu1281-torch291-ubuntu2404",
}
_LINGER_SECONDS = 600.0
_BOOT_SECONDS = 900.0
_LASTING_PULL_ERROR = re.compile(
    r"not found|denied|unauthorized|manifest unknown|does not exist|no match for platform", re.I
)


class Mount(NamedTuple):
    """A `Mount` is a folder or a volume that is mounted in a pod."""

    source: str  # A folder of the node if it is absolute, and otherwise a claim or a volume.
    path: str
    is_read_only: bool = False

    def holds(self, path: str) -> bool:
        """Tell whether `path` is the mount point or lies under it."""
        return f"{path}/".startswith(self.path.rstrip("/") + "/")


def with_gpu_count(settings: Settings) -> Settings:
    """Return the settings with a default number of GPUs, if none was given."""
    if settings.gpus is not None:
        return settings
    return settings._replace(gpus=0 if settings.slots else settings.gpus_per_task or 1)


def image(settings: Settings, config: Mapping[str, Any], default: str = DEFAULT_IMAGE) -> str:
    """Return the registry image for the job, and refuse an image file."""
    if settings.pod_image and _REPLACED_DEFAULTS.get(settings.pod_image) == default:
        default = settings.pod_image
    name = str(settings.image or config.get("image", default)).removeprefix("docker://")
    if name.startswith(("/", "~", ".")) or name.endswith((".sif", ".sqsh")):
        raise GpuhopError(f"--image {name} is a file, and a pod needs an image from a registry")
    return name


def linger(config: Mapping[str, Any]) -> float:
    """Return how many seconds a finished pod waits for a client to collect its files."""
    return float(config.get("linger", _LINGER_SECONDS))


def boot_time(config: Mapping[str, Any]) -> float:
    """Return how many seconds a pod may take to come up."""
    return float(config.get("boot_time", _BOOT_SECONDS))


def is_lasting_pull_error(message: str) -> bool:
    """Tell whether an image will never be pulled. The kubelet tries again after other errors, such as a timeout."""
    return bool(_LASTING_PULL_ERROR.search(message))


def mounts(typed: Sequence[str]) -> list[Mount]:
    """Parse SRC:DST[:ro] entries. Of two at the same path, the later one wins."""
    found: dict[str, Mount] = {}
    for text in typed:
        source, path, *flags = text.split(":")
        if not source.startswith("/") and ("/" in source or source[0] in "~$." or not path):
            raise GpuhopError(f"the mount {source} must be an absolute folder of the node, or NAME:DST for a volume")
        path = os.path.normpath(path or source)
        found[path] = Mount(source, path, bool(flags))
    return list(found.values())


def locate(typed: list[str], base: str | None) -> list[tuple[str, bool]]:
    """Return each path made absolute, and True for "may exist", since only the pod can tell."""
    for path in typed:
        if path.startswith(("~", "$")) or not (base or path.startswith("/")):
            raise GpuhopError(f"{path} must be an absolute path, as the pod sees it")
    return [(os.path.normpath(os.path.join(base or "/", path)), True) for path in typed]


def needs_storage(job: Job, settings: Settings, root: str) -> bool:
    """Tell whether the job keeps data under the root, as a relative --data path or a bare --prepare does."""
    return any(path.startswith(f"{root}/") for path in job.inputs) or bool(settings.prepare and not job.inputs)


def check_prepared_persists(job: Job, settings: Settings, persistent: Sequence[str]) -> None:
    """Refuse a --prepare none of whose --data paths is under one of the persistent folders in `persistent`."""
    is_kept = any(Mount("", top).holds(path) for top in persistent for path in job.inputs)
    if settings.prepare and job.inputs and not is_kept:
        raise GpuhopError(
            f"what --prepare puts in {job.inputs[0]} would go with its pod. Give --data a relative path, "
            f"or one under {' or '.join(persistent)}"
        )


def describe(settings: Settings, pods: int, noun: str = "pod") -> str:
    gpus = (
        f"{settings.gpu_fraction:g} of a GPU" if settings.gpu_fraction else formatting.count(settings.gpus or 0, "GPU")
    )
    return f"{formatting.count(pods, noun)} with {gpus}"
