"""What a test sees of a running cluster."""

import json
import subprocess
from pathlib import Path

from . import daemons, images, registry, slurm, ssh
from .layout import NODES, SSH_HOSTS, Layout, write


class Cluster(Layout):
    """Holds no state of its own, so every method works from any process."""

    sif = images.WITH_PYTHON.sif
    sif_without_python = images.WITHOUT_PYTHON.sif
    docker_image = images.WITH_PYTHON.tag
    docker_image_without_python = images.WITHOUT_PYTHON.tag

    @property
    def registry_image(self) -> str:
        """HOST:PORT/NAME:TAG. Apptainer wants docker:// in front."""
        return registry.reference(self)

    def ssh(self, host: str, script: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs a sh script as the host's user. On the awkward logins, stdout begins with their banner."""
        if host not in (*SSH_HOSTS, "gpubox-jump"):
            raise ValueError(f"no such SSH host: {host}")
        return ssh.execute(self, host, script, check)

    def slurm(self, *argv: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs a Slurm command as root."""
        return slurm.execute(self, *argv, check=check)

    def stop_controller(self) -> None:
        slurm.stop_controller(self)

    def start_controller(self) -> None:
        slurm.start_controller(self)
        for node in NODES:
            if daemons.pid(self, node):
                slurm.wait_for_node(self, node)

    def preempt(self, node: str) -> None:
        """Evicts every job on the node, and returns once the urgent job that did it has come and gone."""
        whole_node = (f"--nodelist={node}", "--exclusive")
        self.slurm("srun", "--partition=urgent", *whole_node, f"--immediate={daemons.PATIENCE_SECONDS}", "true")

    def fail_node(self, node: str) -> None:
        """Kills everything on the node without warning and marks it DOWN. Its /tmp survives."""
        daemons.stop(self, _checked(node))
        self.slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=failed by a test")

    def restore_node(self, node: str) -> None:
        slurm.start_node(self, _checked(node))
        slurm.wait_for_node(self, node)

    def save(self) -> None:
        facts = {"root": self.root, "ports": self.ports, "cgroups": self.cgroups, "is_awkward": self.is_awkward}
        # The rest follows from those, and is here for people and shell scripts.
        for name in ("ssh_config", "slurm_conf", "shared", "sif", "sif_without_python"):
            facts[name] = getattr(self, name)
        for name in ("docker_image", "docker_image_without_python", "registry_image"):
            facts[name] = getattr(self, name)
        facts["hosts"] = {
            host: {"user": self.user(host), "home": self.home(host), "bin": self.bin(host)} for host in self.ssh_hosts
        }
        write(self.json_path, json.dumps(facts, indent=2, default=str))


def attach(json_path: str | Path) -> Cluster:
    facts = json.loads(Path(json_path).read_text())
    return Cluster(Path(facts["root"]), facts["ports"], facts["cgroups"], facts["is_awkward"])


def _checked(node: str) -> str:
    if node not in NODES:
        raise ValueError(f"no such node: {node}")
    return node
