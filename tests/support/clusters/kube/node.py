"""Starts and removes the one pretend machine that runs all of Kubernetes."""

import json
import os
import re
from pathlib import Path

from servers import ServerError, cgroups, daemons
from servers.commands import run
from servers.layout import Layout, write

from . import boot, config, images
from .cluster import Kube
from .config import NODE, PROGRAMS

GPUS = {"nvidia.com/gpu": "64"}


def check_machine() -> None:
    if not (PROGRAMS.parent / ".complete").exists():
        raise ServerError("Kubernetes is not installed: run tests/support/clusters/install.sh")
    if os.geteuid() != 0 or "memory" not in cgroups.current():
        raise ServerError("the test cluster needs root and the cgroup v1 memory controller")


def create(root: Path) -> None:
    """Makes the state folder, with what `remove` needs."""
    for folder, mode in {"": 0o755, "logs": 0o755, "sockets": 0o755, "shared": 0o1777, "private": 0o700}.items():
        (root / folder).mkdir(parents=True)
        (root / folder).chmod(mode)
    write(root / "cgroups.json", json.dumps(cgroups.current() | _systemd_cgroup()))
    write(root / "hosts", [f"127.0.0.1 localhost {NODE}"])


def start(kube: Kube) -> None:
    layout, private = _layout(kube.root), kube.root / "private"
    config.write_all(private)
    images.write_archive(private / "images.tar")
    daemons.start(layout, NODE, boot.lines(private, kube.root / "logs"), hostname=NODE, own_cgroups=True)
    network = f"/proc/{daemons.pid(layout, NODE)}/root{boot.NETWORK}"
    write(kube.bin / "kubectl", _wrapper(private, network), 0o755)

    def succeeds(*args: str) -> bool:
        return kube.kubectl(*args, check=False).returncode == 0

    def is_schedulable() -> bool:
        fields = '{.spec.taints}{.status.conditions[?(@.type=="Ready")].status}'
        return kube.kubectl("get", "node", NODE, f"--output=jsonpath={fields}", check=False).stdout == "True"

    daemons.wait_until(layout, NODE, (private / "started").exists)
    daemons.wait_until(layout, NODE, is_schedulable)
    patch = {"status": {"capacity": GPUS, "allocatable": GPUS}}
    kube.kubectl("patch", "node", NODE, "--subresource=status", "--patch", json.dumps(patch))
    daemons.wait_until(layout, NODE, lambda: succeeds("get", "serviceaccount/default", "configmap/kube-root-ca.crt"))
    (kube.root / "ready").touch()


def is_up(root: Path) -> bool:
    return (root / "ready").exists() and daemons.pid(_layout(root), NODE) is not None


def remove(root: Path) -> None:
    daemons.stop(_layout(root), NODE)
    run("rm", "-rf", "--one-file-system", root)


def _systemd_cgroup() -> dict[str, str]:
    """Unless this hierarchy is mounted too, containerd reports no OOMKilled."""
    own = re.search(r":name=systemd:(.*)", Path("/proc/self/cgroup").read_text())
    folder = own and f"{cgroups.MOUNTS}/systemd{own[1]}"
    return {"name=systemd": folder} if folder and os.path.isdir(folder) else {}


def _layout(root: Path) -> Layout:
    return Layout(root, {}, json.loads((root / "cgroups.json").read_text()))


def _wrapper(private: Path, network: str) -> list[str]:
    return [
        "#!/bin/sh",
        f"export KUBECONFIG={private}/kubeconfig KUBECACHEDIR={private}/cache KUBERC=off",
        f'exec /usr/bin/nsenter --net={network} {PROGRAMS}/kubectl "$@"',
    ]
