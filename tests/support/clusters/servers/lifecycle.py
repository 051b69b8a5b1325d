"""Brings a whole cluster up, and has it torn down afterwards."""

import contextlib
import os
import random
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cgroups, daemons, engines, images, machines, registry, slurm, slurm_config, ssh, users
from .cluster import Cluster
from .daemons import ServerError
from .layout import LISTENERS, NODES, PREFIX, SSH_HOSTS

# Not /tmp or /var/tmp: each host has its own, and Apptainer would show them to containers unasked.
STATE_PARENT = Path("/srv")
PORTS = range(10000, 20000)  # Below those that outgoing connections take.


@contextlib.contextmanager
def start(is_awkward: bool = False) -> Iterator[Cluster]:
    _check_machine()
    with contextlib.ExitStack() as stack:
        with _readable_by_all():
            cluster = Cluster(_new_state_folder(), _free_ports(), cgroups.current(), is_awkward)
            cluster.save()
            stack.enter_context(_janitor(cluster))
            _bring_up(cluster)
        yield cluster


def _bring_up(cluster: Cluster) -> None:
    for folder in ("logs", "shared"):
        (cluster.root / folder).mkdir()
    cluster.shared.chmod(0o1777)
    images.build_missing()
    users.create(cluster)
    machines.write_common_files(cluster, (*SSH_HOSTS, *NODES))
    slurm_config.write_all(cluster)
    with ThreadPoolExecutor() as pool:
        for started in [pool.submit(part, cluster) for part in (slurm.start, registry.start, _start_hosts)]:
            started.result()


def _start_hosts(cluster: Cluster) -> None:
    ssh.start(cluster)
    if cluster.is_awkward:
        return
    cluster.ssh("gpubox", engines.import_script("podman"))
    daemons.wait_until(cluster, "gpubox", lambda: cluster.ssh("gpubox", "docker info", check=False).returncode == 0)
    cluster.ssh("gpubox", engines.import_script("docker"))


@contextlib.contextmanager
def _janitor(cluster: Cluster) -> Iterator[None]:
    janitor = subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.janitor", cluster.json_path],
        cwd=Path(__file__).parents[__package__.count(".") + 1],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Out of reach of Ctrl-C.
    )
    try:
        yield
    finally:
        _, complaint = janitor.communicate("\n")
        if janitor.returncode:
            raise ServerError(f"could not tear down {cluster.root}:\n{complaint}")


@contextlib.contextmanager
def _readable_by_all() -> Iterator[None]:
    previous = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(previous)


def _check_machine() -> None:
    if os.geteuid() != 0:
        raise ServerError("the test servers need root")
    if not (PREFIX / "py36" / ".complete").exists():
        raise ServerError("the test servers are not installed: run tests/support/clusters/install.sh")
    if "memory" not in cgroups.current():
        raise ServerError("the test servers need the cgroup v1 memory controller")


def _new_state_folder() -> Path:
    """Its name is short because Unix sockets live in it and user names begin with it."""
    folder = STATE_PARENT / f"gh{secrets.token_hex(3)}"
    folder.mkdir(parents=True)
    return folder


def _free_ports() -> dict[str, int]:
    shuffled = random.SystemRandom().sample(PORTS, len(PORTS))  # A test's seed must not make two clusters agree.
    return dict(zip(LISTENERS, filter(_reserve, filter(_is_free, shuffled)), strict=False))


def _reserve(port: int) -> bool:
    """Keep the other workers, whose servers start at the same time, from choosing it too."""
    name = socket.socket(socket.AF_UNIX)
    try:
        name.bind(f"\0gpuhop-test-port-{port}")
    except OSError:
        name.close()
        return False
    name.detach()  # It stays bound until this process ends.
    return True


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
