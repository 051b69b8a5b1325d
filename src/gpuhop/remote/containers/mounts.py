"""These functions decide what a job's container is made of: its image file and its mounts."""

import os
from typing import List, Optional, Sequence

from ..jobdir import workspace
from ..jobdir.spec import Job, Settings
from ..system.errors import GpuhopError
from . import runtime_commands
from .runtime_commands import Container

_MOST_LINKS = 40  # As many as Linux follows.


def container_for(folder: str, job: Job, settings: Settings, gpus: str, more: List[str]) -> Container:
    """Return the job's container, with the user's mounts and those that gpuhop needs. `more` adds folders to share."""
    assert settings.container and settings.image
    # /tmp holds the GPU locks and the MPS pipes.
    shared = ["/tmp", workspace.root(folder), *more]
    if settings.mount_home:
        shared.append(os.path.expanduser("~"))
    named = (os.environ.get(name, "") for name in ("GPUHOP_LOCK_DIR", "TMPDIR", "SLURM_TMPDIR"))
    shared += [os.path.normpath(path) for path in named if os.path.isabs(path) and os.path.isdir(path)]
    shared += job.inputs
    if not job.snapshot and os.path.isdir(job.workdir):
        shared.append(job.workdir)
    mounts = _showing(shared, settings.mounts) + list(settings.mounts)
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
    return Container(
        settings.container, image, mounts, gpus, has_home=settings.mount_home, is_scheduled=settings.is_scheduled
    )


def _showing(paths: List[str], own_mounts: Sequence[str]) -> List[str]:
    """Return the mounts that are needed, beside the user's own, for each of these paths to lead where it does outside.

    A link within a mounted folder is still a link in the container, so what it points to must be there too.
    """
    sources = {destination: source for source, destination, *_ in (mount.split(":") for mount in own_mounts)}
    mounts = []
    waiting = [(path, path, 0) for path in sorted(set(paths) - {"/"})]
    while waiting:
        path, on_host, links = waiting.pop(0)
        outer = max((top for top in sources if f"{path}/".startswith(f"{top}/")), key=len, default=None)
        if outer is None:
            sources[path] = path
            mounts.append(f"{os.path.realpath(on_host) if links else path}:{path}")
        elif sources[outer] == outer and links < _MOST_LINKS:
            beyond = _through_first_link(outer, path)
            if beyond and os.path.exists(on_host):
                waiting.append((beyond, on_host, links + 1))
    return sorted(mounts, key=lambda mount: mount.split(":")[1])


def _through_first_link(top: str, path: str) -> Optional[str]:
    """Return the path with its first link below `top` replaced by that link's text, or None if it has no link there."""
    names = os.path.relpath(path, top).split("/")
    for depth in range(1, len(names) + 1):
        link = os.path.join(top, *names[:depth])
        if path != top and os.path.islink(link):
            return os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link), *names[depth:]))
    return None


def image_file(folder: str, image: str) -> str:
    """Return the file that Apptainer runs: the image itself, or the file that a registry image is pulled into."""
    if image.startswith("/"):
        return image
    import hashlib

    name = runtime_commands.without_scheme(image)
    readable = "".join(char if char.isalnum() else "-" for char in name.rpartition("/")[2])[:60]
    return f"{workspace.root(folder)}/images/{readable}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:12]}.sif"
