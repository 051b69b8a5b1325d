"""This module keeps a target's environments, in `ROOT/envs/`.

An environment cannot be moved, so each is built in a folder of its own, NAME.SUFFIX. The link NAME is made last, and
only a build that it leads to is ever used.
"""

import contextlib
import glob
import hashlib
import os
import shutil
from typing import Callable, List, NamedTuple, Optional

from ..system import files
from ..system.errors import GpuhopError
from ..system.shared_lock import SharedLock
from .spec import EnvSpec
from .tools import Python

PREFIX = "env"  # Within a build's folder.
RECORD = "built.json"


class Built(NamedTuple):
    """This is the content of a build's `built.json`. That file is touched whenever a job uses the build."""

    title: str
    python: str
    machine: str
    image: str
    packages: List[str]


def folder_of(root: str) -> str:
    return f"{root}/envs"


def name_for(spec: EnvSpec, python: Optional[Python], image: str) -> str:
    """Return the name of the environment for this content, Python, architecture and image."""
    identity: List[object] = [os.uname().machine, image]
    if python:  # The patch level is left out, since a cluster's nodes are not all updated at once.
        identity += [python.version[:2], os.path.realpath(python.base_prefix)]
    if python and image:  # A tag can come to mean another image.
        identity += [sorted(n for n in files.list_folder(site) if "-info" in n) for site in python.site_folders]
    return f"{spec.digest}-{hashlib.sha256(files.dumps(identity)).hexdigest()[:6]}"


def find(root: str, name: str) -> Optional[str]:
    """Return the folder of the finished build of that name, unless its Python is gone or a job has changed it."""
    if name not in files.list_folder(folder_of(root)):  # Listing a folder makes NFS forget what was missing in it.
        return None
    build = f"{folder_of(root)}/{os.readlink(f'{folder_of(root)}/{name}')}"
    is_whole = os.path.exists(f"{build}/{PREFIX}/bin/python") and os.path.exists(f"{build}/{RECORD}")
    return build if is_whole and read_record(build).packages == packages_in(build) else None


def packages_in(build: str) -> List[str]:
    """Return the name and version of each Python package that is installed in a build."""
    found = glob.glob(f"{glob.escape(build)}/{PREFIX}/lib/python*/site-packages/*.dist-info")
    return sorted({os.path.splitext(os.path.basename(path))[0] for path in found})


def names(root: str) -> List[str]:
    """Return the name of every environment, finished or not."""
    return sorted({entry.partition(".")[0] for entry in files.list_folder(folder_of(root))} - {""})


def read_record(build: str) -> Built:
    return files.known_fields(Built, files.read_json(f"{build}/{RECORD}"))


def lock_of(root: str, name: str) -> SharedLock:
    return SharedLock(f"{root}/locks/env-{name}")


def obtain(root: str, name: str, build: Callable[[str], Built], on_wait: Callable[[], None]) -> str:
    """Return the folder of the finished build of that name. If there is none, wait for one, or have `build` make it."""
    found, lock = find(root, name), lock_of(root, name)
    while found is None:
        with lock.held(on_wait):
            found = find(root, name) or _build(root, name, build, lock)
    mark_used(found)
    return found


def mark_used(build: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(f"{build}/{RECORD}")


def remove(root: str, name: str) -> None:
    """Remove an environment, with all its builds. The caller holds its lock."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{folder_of(root)}/{name}")
    for folder in _builds(root, name):
        shutil.rmtree(folder, ignore_errors=True)


def _builds(root: str, name: str) -> List[str]:
    return [
        f"{folder_of(root)}/{entry}" for entry in files.list_folder(folder_of(root)) if entry.startswith(f"{name}.")
    ]


def _build(root: str, name: str, build: Callable[[str], Built], lock: SharedLock) -> Optional[str]:
    """Build the environment, link to it, and return its folder. Return None if another builder takes the lock."""
    for former in _builds(root, name):
        if RECORD not in files.list_folder(former):  # One that was finished may have tasks running in it.
            shutil.rmtree(former, ignore_errors=True)
    folder = f"{folder_of(root)}/{name}.{os.urandom(3).hex()}"
    os.makedirs(folder)
    try:
        files.write_atomically(f"{folder}/{RECORD}", files.pack(build(folder)._asdict()))
        if lock.is_held():
            os.symlink(os.path.basename(folder), f"{folder}/link")
            os.replace(f"{folder}/link", f"{folder_of(root)}/{name}")
            return folder
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if lock.is_held() or not isinstance(error, (GpuhopError, OSError)):
            raise
    shutil.rmtree(folder, ignore_errors=True)
    return None
