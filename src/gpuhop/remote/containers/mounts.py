"""These functions decide what a job's container is made of: its image file and its mounts."""

import os
from typing import List

from ..jobdir import workspace
from ..jobdir.spec import Job, Settings
from ..system.errors import GpuhopError
from . import runtime_commands
from .runtime_commands import Container


def container_for(folder: str, job: Job, settings: Settings, gpus: str, more: List[str]) -> Container:
    """Return the job's container, with the user's mounts and those that gpuhop needs. `more` adds folders to share."""
    assert settings.container and settings.image
    # /tmp holds the GPU locks and the MPS pipes.
    shared = ["/tmp", os.path.expanduser("~"), workspace.root(folder), *more]
    lock_folder = os.environ.get("GPUHOP_LOCK_DIR")
    if lock_folder and os.path.isdir(lock_folder):
        shared.append(lock_folder)
    shared += job.inputs
    if not job.snapshot and os.path.isdir(job.workdir):
        shared.append(job.workdir)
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
    """Return the file that Apptainer runs: the image itself, or the file that a registry image is pulled into."""
    if image.startswith("/"):
        return image
    import hashlib

    name = runtime_commands.without_scheme(image)
    readable = "".join(char if char.isalnum() else "-" for char in name.rpartition("/")[2])[:60]
    return f"{workspace.root(folder)}/images/{readable}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}.sif"
