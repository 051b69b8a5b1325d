"""These endpoints serve `image build` on a target: they say whom to build for, and make the image ready.

Each build is a file of its own, and the image's name is a link to the newest. To replace the file itself would
break a running job on NFS, and change what a queued one runs.
"""

import contextlib
import glob
import json
import os
import re
from typing import List, Optional, Tuple

from ..jobdir import paths
from ..system import files, wire
from ..system.errors import GpuhopError
from . import images, runtime_commands
from .mounts import image_file

ENGINES = runtime_commands.ENGINES

_SUFFIXES = {"apptainer": ".sif", "pyxis": ".sqsh", "edf": ".sqsh"}
_PULLED = "pulled"  # In place of a build's id: the file that a job's submission pulled.


@wire.endpoint
def identity() -> Tuple[int, int, str]:
    """Return the user id, the group id and the machine's architecture."""
    return os.getuid(), os.getgid(), os.uname().machine


@wire.endpoint
def runtime(chosen: Optional[str], setup: List[str], is_scheduled: bool) -> str:
    """Return the container runtime to build for. Raise if it needs enroot, and that is missing."""
    name = chosen or images.choose_runtime(setup, is_scheduled)
    if name in runtime_commands.SRUN_PLUGINS and images.run_after_setup(setup, "command -v enroot", 120).code:
        raise GpuhopError(
            f"making a .sqsh needs enroot, which was not found on {os.uname().nodename}. "
            "If a module provides it, add that to the target's `setup`"
        )
    return name


@wire.endpoint
def has_file(root: str, name: str) -> bool:
    """Tell whether the target has a .sif for the image of that name."""
    return os.path.exists(f"{_stem(root, name)}.sif")


@wire.endpoint
def make_ready(root: str, names: List[str], image_id: str, architecture: str, runtime: str, setup: List[str]) -> str:
    """Pull a built image, point its name at it, and return what --image takes.

    `names` are the image's name in full, and as it was typed.
    """
    if runtime in ENGINES:
        images.pull_into_engine(runtime, names[0], setup)
        return names[0]
    stem, suffix = _stem(root, names[-1]), _SUFFIXES[runtime]
    build = f"{stem}.{image_id[:12]}"
    if not os.path.exists(build + suffix):
        images.pull_into_file(root, names[0], build + suffix, setup, architecture)
    if runtime == "edf":
        files.write_atomically(f"{build}.toml", f"image = {json.dumps(build + suffix, ensure_ascii=False)}\n".encode())
        suffix = ".toml"
    link, tmp = stem + suffix, f"{stem}{suffix}.{os.urandom(4).hex()}"
    if os.path.isfile(link) and not os.path.islink(link):
        with contextlib.suppress(OSError):  # A second name keeps it whole for the jobs that have it open.
            os.link(link, f"{stem}.{_PULLED}{suffix}")
    os.symlink(os.path.basename(build + suffix), tmp)
    os.replace(tmp, link)
    _prune(root, stem, build, names)
    return link


def _stem(root: str, name: str) -> str:
    """Return the image's path without a suffix. A job that is given the registry's name looks there too."""

    return os.path.splitext(image_file(f"{root}/jobs/any", name))[0]


def _prune(root: str, stem: str, newest: str, names: List[str]) -> None:
    """Remove older builds of an image.

    One stays for as long as a job's folder names it, since that job can run or be resumed.
    """
    used = set()
    for path in glob.glob(f"{glob.escape(root)}/jobs/*/{paths.SUBMISSIONS}/*.json"):
        try:
            image = runtime_commands.without_scheme(files.read_json(path)["settings"].get("image") or "")
        except FileNotFoundError:
            continue
        except (OSError, GpuhopError, KeyError):
            return
        is_unpinned = image in names or os.path.splitext(image)[0] == stem
        used.add(f"{stem}.{_PULLED}" if is_unpinned else os.path.splitext(image)[0])
    for path in glob.glob(f"{glob.escape(stem)}.*.*"):
        build = os.path.splitext(path)[0]
        if re.fullmatch(rf"[0-9a-f]{{12}}|{_PULLED}", build[len(stem) + 1 :]) and build not in {newest, *used}:
            with contextlib.suppress(OSError):
                os.unlink(path)
