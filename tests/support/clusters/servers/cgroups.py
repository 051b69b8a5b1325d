"""Gives a server a cgroup subtree of its own, below the caller's so that the caller's limits still apply."""

import errno
import os
import time
from pathlib import Path

from .layout import Layout

MOUNTS = Path("/sys/fs/cgroup")


def current() -> dict[str, str]:
    """This process's folder in each cgroup v1 controller."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    folders = {name: f"{MOUNTS}/{name}{path}" for _, name, path in rows if name and "=" not in name}
    return {name: folder for name, folder in folders.items() if os.path.isdir(folder)}


def create(layout: Layout, server: str) -> list[Path]:
    folders = _folders(layout, server)
    for folder in folders:
        folder.mkdir(exist_ok=True)
        for setting in ("cpuset.cpus", "cpuset.mems"):  # A new cpuset is empty and admits no process.
            if (folder / setting).exists():
                (folder / setting).write_text((folder.parent / setting).read_text())
    return folders


def remount_lines(layout: Layout) -> list[str]:
    """Shell lines that, in a new cgroup namespace, make the subtree look like the whole hierarchy."""
    lines = [f"umount --recursive {MOUNTS}", f"mount -t tmpfs -o mode=755 cgroups {MOUNTS}"]
    return lines + [f"mount --mkdir -t cgroup -o {name} cgroup {MOUNTS}/{name}" for name in layout.cgroups]


def remove(layout: Layout, server: str) -> None:
    for top in _folders(layout, server):
        for folder, _, _ in os.walk(top, topdown=False):
            _remove_when_empty(folder)


def _remove_when_empty(folder: str) -> None:
    deadline = time.monotonic() + 10
    while os.path.isdir(folder):
        try:
            os.rmdir(folder)
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _folders(layout: Layout, server: str) -> list[Path]:
    return [Path(parent, f"{layout.root.name}-{server}") for parent in layout.cgroups.values()]
