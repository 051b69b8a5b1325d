"""Targets on the test cluster."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sysconfig
from pathlib import Path

from harness import BIN, read_each_process, until
from wheels import make_channel

SRUN = Path(__file__).parent / "fakes/srun"  # With the flags of Pyxis and EDFs.
WHEELS = Path(__file__).parents[2] / ".tools/wheels"


class Site:
    def __init__(self, hop, cluster):
        self.hop = hop
        self.cluster = cluster
        self.shared = cluster.shared / os.urandom(4).hex()
        self.shared.mkdir()
        self.shared.chmod(0o777)
        self._dropped = []
        self._sockets = self.shared / "sockets"
        self._sockets.mkdir()
        self.ssh_args = ["-F", str(cluster.ssh_config), "-o", f"ControlPath={self._sockets}/%n"]
        hop.config.write_text("")

    def add(self, name, host, default=True, **settings):
        kind = "slurm" if host.startswith("login") else "ssh"
        table = {"kind": kind, "host": host, "ssh_args": self.ssh_args, "root": self.root(name), **settings}
        lines = [f"[targets.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
        lines += ["[defaults]", f'on = "{name}"'] * default
        with self.hop.config.open("a") as file:
            file.write("\n".join(lines) + "\n")
        return self.hop

    def root(self, name):
        return f"{self.shared}/{name}"

    def drop_in(self, host, name, script):
        """Put a program first on a host's PATH, for this test."""
        path = self.cluster.bin(host) / name
        path.write_text(script)
        path.chmod(0o755)
        self._dropped.append(path)

    def slurm_jobs(self, job="", states="all"):
        rows = self.cluster.slurm("squeue", "-h", "-t", states, "-o", "%i %j %T").stdout.splitlines()
        return [row.split() for row in rows if f"gpuhop-{job}" in row]

    def real_sbatch(self, files, *arguments):
        """Submit job.sbatch by hand, and return the folder and the job's id."""
        folder = self.shared / "by-hand"
        (folder / "logs").mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_text(text)
        for path in (folder, folder / "logs"):
            path.chmod(0o777)
        submit = f"cd {folder} && bash -lc 'sbatch --parsable job.sbatch {' '.join(arguments)}'"
        return folder, self.cluster.ssh("login", submit).stdout.split()[-1]

    def wait_for(self, job_id):
        until(lambda: not self.cluster.slurm("squeue", "-h", "-j", job_id).stdout, 120)

    def reach_time_limit(self, job_id):
        # Slurm refuses an end in the past, which "now" is if the second turns before the controller reads it.
        update = ("scontrol", "update", f"JobId={job_id}", "EndTime=now")
        until(lambda: self.cluster.slurm(*update, check=False).returncode == 0)

    def drop_connections(self):
        """End this test's shared connections, and with them their sessions."""
        for socket in self.sockets():
            subprocess.run(["ssh", "-S", socket, "-O", "exit", "any"], capture_output=True)

    def sockets(self):
        return list(self._sockets.iterdir())

    def pid_on(self, host):
        """A process of that host, as this machine numbers it."""
        from servers import daemons

        (child,) = Path(f"/proc/{(pid := daemons.pid(self.cluster, host))}/task/{pid}/children").read_text().split()
        return child

    def readable(self, folder):
        """A copy that the cluster's users can reach, made of hard links where it can be. All tests share it."""
        copy = self.cluster.shared / Path(folder).name
        if copy.exists():
            return copy
        if subprocess.run(["cp", "-al", folder, copy], capture_output=True).returncode:
            subprocess.run(["cp", "-aT", "--remove-destination", folder, copy], check=True)
        return copy

    def packages(self):
        """Return the bash that gives a job this environment's packages and launchers."""
        folder = self.readable(sysconfig.get_path("purelib"))
        (self.shared / "bin").mkdir()
        for name in ("torchrun", "accelerate", "deepspeed"):
            (self.shared / "bin" / name).write_text(
                "#!/usr/bin/python3\n" + (BIN / name).read_text().partition("\n")[2]
            )
            (self.shared / "bin" / name).chmod(0o755)
        return f"export PYTHONPATH={folder} PATH={self.shared}/bin:$PATH HF_HUB_OFFLINE=1"

    def conda(self, host, tool):
        """Give a host conda or micromamba, and return the variables that keep it to a channel on the disk."""
        from servers.layout import PREFIX

        program = PREFIX / "conda/bin/conda" if tool == "conda" else shutil.copy(shutil.which(tool), self.shared)
        self.drop_in(host, tool, f'#!/bin/sh\nexec {program} "$@"\n')
        make_channel(self.shared / "conda-forge", PREFIX / "conda-packages")
        settings = {
            "CHANNEL_ALIAS": self.shared.as_uri(),
            "PKGS_DIRS": self.shared / "pkgs",
            "NUMBER_CHANNEL_NOTICES": 0,
        }
        return [f"CONDA_{name}={value}" for name, value in settings.items()]

    def print_logs(self):
        """pytest shows this if the test has failed. The cluster's folder is gone by then."""
        for path in sorted(self.shared.glob("*/jobs/*/**/*.log"))[:20]:
            with contextlib.suppress(OSError):
                print(f"==> {path}\n{path.read_bytes()[-2000:].decode(errors='replace')}")

    def clean_up(self):
        self.print_logs()
        self.drop_connections()
        for path in self._dropped:
            path.unlink(missing_ok=True)
        for row in self.slurm_jobs(states="PENDING,RUNNING"):
            self.cluster.slurm("scancel", row[0])
        for pid, command in read_each_process("cmdline"):
            if f"{self.shared}/".encode() in command and b"runner.pyz" in command:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGTERM)


class Namespace:
    """Targets on the test Kubernetes."""

    def __init__(self, hop, kubernetes, name):
        self.hop = hop
        self.cluster = kubernetes
        self.name = name
        (hop.folder / "bin/kubectl").symlink_to(kubernetes.bin / "kubectl")

    def target(self, **settings):
        defaults = {"kind": "kubernetes", "namespace": self.name, "image": self.cluster.image}
        return self.hop.target("there", **defaults | settings)

    def with_claim(self, **settings):
        """Returns the claim's folder."""
        folder = self.cluster.claim(self.name, "work")
        self.target(volume="work", **settings)
        return folder

    def runai(self, generation, **settings):
        fake = self.cluster.runai(generation, self.hop.folder / "bin", "lab", namespace=self.name)
        root = f"{self.cluster.shared}/{self.name}"
        self.hop.target("there", kind="runai", project="lab", root=root, image=self.cluster.image, **settings)
        return fake

    def get(self, *what):
        return json.loads(self.cluster.kubectl("-n", self.name, "get", *what, "-o", "json").stdout)["items"]

    def running_pods(self):
        return [pod["metadata"]["name"] for pod in self.get("pods") if pod["status"]["phase"] == "Running"]

    def evict(self):
        (pod,) = self.running_pods()
        self.cluster.evict(self.name, pod)


def use_runtime(site, runtime, has_python=True):
    """A target whose setup leaks the host's Python, and the options that choose an image for it."""
    cluster = site.cluster
    host = "gpubox" if runtime in ("docker", "podman") else "login"
    site.add("t", host, container=runtime, setup=["export PYTHONPATH=/host/lib SITE=set", "test -d /etc/ssh"])
    image = cluster.sif if has_python else cluster.sif_without_python
    if host == "gpubox":
        image = cluster.docker_image if has_python else cluster.docker_image_without_python
    elif runtime != "apptainer":
        site.drop_in("login", "srun", SRUN.read_text())
        path = site.shared / ("image.sqsh" if runtime == "pyxis" else "image.toml")
        path.symlink_to(image) if runtime == "pyxis" else path.write_text(f'image = "{image}"\n')
        image = path
    return host, ["--image", image]
