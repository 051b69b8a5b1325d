"""Which hosts a cluster has, and where its files, users and ports are."""

import os
from dataclasses import dataclass
from pathlib import Path

PREFIX = Path(os.environ.get("GPUHOP_TEST_PREFIX", "/opt/gpuhop-test"))

NODES = ("n1", "n2")
AWKWARD_LOGINS = ("login-tcsh", "login-zsh", "login-fish")
SLURM_LOGINS = ("login", *AWKWARD_LOGINS)
SSH_HOSTS = (*SLURM_LOGINS, "gpubox", "oldbox")
LISTENERS = (*SSH_HOSTS, *NODES, "slurmctld", "slurmdbd", "mariadb", "registry")

_SAME_ACCOUNT_AS = {"gpubox-jump": "gpubox", "n1": "login", "n2": "login"}


def _account(host: str) -> str:
    host = _SAME_ACCOUNT_AS.get(host, host)
    if host not in SSH_HOSTS:
        raise ValueError(f"no such host: {host}")
    return host


@dataclass(frozen=True)
class Layout:
    root: Path
    ports: dict[str, int]
    cgroups: dict[str, str]  # For each controller, the cgroup of the process that started the cluster.
    is_awkward: bool = False  # See awkward.py.

    @property
    def ssh_hosts(self) -> tuple[str, ...]:
        return ("login",) if self.is_awkward else SSH_HOSTS

    def address(self, host: str) -> str:
        """On the awkward cluster the nodes have a network of their own, which leads only to the login node."""
        if not self.is_awkward or host == "localhost":
            return "127.0.0.1"
        high, low = divmod(self.ports["slurmctld"], 256)
        return f"10.{high}.{low}.{2 if host in NODES else 1}"

    def user(self, host: str) -> str:
        return f"{self.root.name}-{_account(host)}"

    def home(self, host: str) -> Path:
        return self.root / "home" / _account(host)

    def bin(self, host: str) -> Path:
        """The first folder on the host's PATH, and on that of the jobs submitted from it."""
        return self.root / "bin" / _account(host)

    def tmp(self, host: str) -> Path:
        """What the host or node sees as /tmp."""
        return self.root / "disks" / host.removesuffix("-jump") / "tmp"

    def log(self, server: str) -> Path:
        return self.root / "logs" / f"{server}.log"

    @property
    def shared(self) -> Path:
        """Writable by everyone, and at the same path on every host and node."""
        return self.root / "shared"

    @property
    def ssh_config(self) -> Path:
        return self.root / "ssh" / "config"

    @property
    def slurm_conf(self) -> Path:
        return self.root / "slurm" / "slurm.conf"

    @property
    def json_path(self) -> Path:
        return self.root / "cluster.json"


def write(path: Path, text: str | list[str], mode: int = 0o644) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode)
    path.chmod(mode)
    path.write_text(text if isinstance(text, str) else "\n".join(text) + "\n")
    return path
