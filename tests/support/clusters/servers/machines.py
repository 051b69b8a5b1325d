"""Shell lines that give a pretend machine its own disk and its own choice of programs."""

import functools
from collections.abc import Iterable
from pathlib import Path

from .commands import run
from .layout import PREFIX, Layout, write

CONTAINER_ENGINES = ("docker", "podman")

APPTAINER_WRAPPER = f"""\
#!/bin/sh
# Without FUSE an image cannot be mounted, only unpacked.
test -w /dev/fuse || export APPTAINER_UNSQUASH=true
export PATH="$PATH:{PREFIX}/apptainer/bin"
exec {PREFIX}/apptainer/bin/apptainer "$@"
"""


@functools.cache
def slurm_commands() -> tuple[str, ...]:
    files = map(Path, run("dpkg-query", "--listfiles", "slurm-client").stdout.splitlines())
    return tuple(file.name for file in files if file.parent == Path("/usr/bin"))


def own_disk(layout: Layout, host: str) -> list[str]:
    tmp = layout.tmp(host)
    var_tmp = tmp.with_name("var-tmp")
    return [
        f"install -d -m 1777 {tmp} {var_tmp}",
        f"mount --bind {tmp} /tmp",
        f"mount --bind {var_tmp} /var/tmp",
        "mount -t tmpfs shm /dev/shm",
        *empty("/run", "/usr/local/bin"),
    ]


def empty(*folders: object) -> list[str]:
    return [f"mount -t tmpfs -o mode=755 empty {folder}" for folder in folders]


def change_programs(without: Iterable[str], links: dict[str, Path] | None = None) -> list[str]:
    """Lays changes over /usr/bin. To overlayfs, a 0:0 device means that the file below is gone."""
    links = links or {}
    return [
        "mkdir /run/changes",
        *(f"mknod /run/changes/{name} c 0 0" for name in without if name not in links),
        *(f"ln -s {target} /run/changes/{name}" for name, target in links.items()),
        "mount -t overlay -o lowerdir=/run/changes:/usr/bin programs /usr/bin",
    ]


def with_apptainer(layout: Layout) -> list[str]:
    return [f"cp {layout.root}/apptainer /usr/local/bin/"]


def write_common_files(layout: Layout, hostnames: Iterable[str]) -> None:
    write(layout.root / "apptainer", APPTAINER_WRAPPER, 0o755)
    # A line each, or every name's canonical form would be the first.
    write(layout.root / "hosts", [f"{layout.address(name)} {name}" for name in ("localhost", *hostnames)])
