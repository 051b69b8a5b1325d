"""Docker and rootless Podman on gpubox."""

from pathlib import Path

from . import images, machines, users
from .layout import Layout, write


def boot_lines(layout: Layout) -> list[str]:
    """Starts Docker inside gpubox, so that a bind mount means the path that its user sees."""
    _configure_podman(layout)
    folder = layout.root / "docker"
    containerd = write(
        folder / "containerd.toml",
        [
            "version = 2",
            f'root = "{folder}/containerd"',
            'disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]',
        ],
    )
    dockerd = (
        f"dockerd --containerd /run/containerd/containerd.sock --data-root {folder}/data"
        f" --group {layout.user('gpubox')} --oom-score-adjust 0"
        " --bridge none --iptables=false --ip-forward=false --ip-masq=false"  # Leave the machine's network alone.
    )
    if Path("/sys/class/net/docker0").exists():  # `--bridge none` would delete the machine's own Docker bridge.
        dockerd = f"unshare --net {dockerd}"
    return [
        *machines.empty("/etc/docker"),
        "mount --make-rshared /",
        f"containerd --config {containerd} &",
        "until test -S /run/containerd/containerd.sock; do kill -0 $!; sleep 0.05; done",
        f"({dockerd} || kill $$) &",
    ]


def import_script(engine: str) -> str:
    settings = f"--change 'ENV PATH={images.PATH}' --change 'CMD [\"/bin/sh\"]'"
    return " && ".join(f"{engine} import {settings} {image.tar} {image.tag}" for image in images.ALL)


def _configure_podman(layout: Layout) -> None:
    folder = layout.home("gpubox") / ".config" / "containers"
    write(
        folder / "containers.conf",
        [
            "[containers]",
            'netns = "host"',  # A private network would need /dev/net/tun.
            "[engine]",
            'cgroup_manager = "cgroupfs"',
            'events_logger = "file"',
        ],
    )
    write(folder / "storage.conf", ["[storage]", 'driver = "overlay"', f'graphroot = "{layout.root}/podman"'])
    write(
        folder / "registries.conf",
        ["[[registry]]", f'location = "127.0.0.1:{layout.ports["registry"]}"', "insecure = true"],
    )
    (layout.root / "podman").mkdir()
    users.give(layout, "gpubox", layout.root / "podman")
    users.give(layout, "gpubox", layout.home("gpubox"))
