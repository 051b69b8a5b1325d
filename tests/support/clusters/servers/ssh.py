"""The SSH hosts, and the client configuration that reaches them."""

import shlex
import subprocess
from pathlib import Path

from . import awkward, daemons, engines, machines
from .commands import run
from .layout import AWKWARD_LOGINS, NODES, PREFIX, SLURM_LOGINS, SSH_HOSTS, Layout, write


def start(layout: Layout) -> None:
    folder = layout.ssh_config.parent
    write(layout.ssh_config, _client_config(layout))
    for key in ("client_key", "host_key"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", key, "-f", folder / key)
    host_key = (folder / "host_key.pub").read_text().strip()
    write(folder / "known_hosts", [f"[127.0.0.1]:{layout.ports[host]} {host_key}" for host in SSH_HOSTS])
    for host in layout.ssh_hosts:
        config = write(folder / f"{host}.conf", _server_config(layout, host))
        script = [*awkward.boot_lines(layout), *machines.own_disk(layout, host), *_software(layout, host)]
        script += ["mkdir /run/sshd", f"exec /usr/sbin/sshd -D -e -f {config}"]
        daemons.start(layout, host, script, hostname=host, own_cgroups=host == "gpubox")
    for host in layout.ssh_hosts:
        daemons.wait_for_port(layout, host)


def execute(layout: Layout, host: str, script: str, check: bool = True) -> subprocess.CompletedProcess[str]:
    # The script travels on stdin, which spares it the login shell's quoting rules.
    wrapped = f"exec sh -c {shlex.quote(script)} </dev/null\n"
    return run("ssh", "-F", layout.ssh_config, "-o", "BatchMode=yes", host, "sh", stdin=wrapped, check=check)


def _software(layout: Layout, host: str) -> list[str]:
    slurm, container_engines = machines.slurm_commands(), machines.CONTAINER_ENGINES
    apptainer = machines.with_apptainer(layout)
    if host == "login":
        return apptainer + machines.change_programs(without=container_engines)
    if host in AWKWARD_LOGINS:
        return apptainer + machines.change_programs(without=slurm + container_engines)
    no_slurm_config = machines.empty(layout.slurm_conf.parent)
    if host == "gpubox":
        return apptainer + no_slurm_config + machines.change_programs(without=slurm) + engines.boot_lines(layout)
    pythons = [program.name for program in Path("/usr/bin").glob("python*")]
    return no_slurm_config + machines.change_programs(
        without=[*slurm, *container_engines, *pythons, "rsync"], links={"python3": PREFIX / "py36/bin/python3.6"}
    )


def _environment(layout: Layout, host: str) -> dict[str, object]:
    path = {"PATH": f"{layout.bin(host)}:/usr/local/bin:/usr/bin:/bin"}
    if host == "oldbox":
        return path | {"LANG": "C", "LC_ALL": "C"}
    common = path | {"LANG": "C.UTF-8", "APPTAINER_NO_HTTPS": "true"}
    return common | ({"SLURM_CONF": layout.slurm_conf} if host in SLURM_LOGINS else {})


def _server_config(layout: Layout, host: str) -> str:
    folder = layout.ssh_config.parent
    variables = " ".join(f"{name}={value}" for name, value in _environment(layout, host).items())
    destinations = " ".join(f"{name}:*" for name in ("127.0.0.1", "localhost", *SSH_HOSTS, *NODES))
    return f"""\
ListenAddress 127.0.0.1:{layout.ports[host]}
AddressFamily inet
PidFile none
HostKey {folder}/host_key
AllowUsers {layout.user(host)}
AuthenticationMethods publickey
AuthorizedKeysFile {folder}/client_key.pub
StrictModes no
PrintMotd no
PrintLastLog no
MaxStartups 200
MaxSessions {1 if host == "oldbox" else 10}
PermitOpen {destinations}
Subsystem sftp internal-sftp
SetEnv {variables}
"""


def _client_config(layout: Layout) -> str:
    folder = layout.ssh_config.parent
    hosts = "".join(
        f"Host {alias}\n    User {layout.user(alias)}\n    Port {layout.ports[alias.removesuffix('-jump')]}\n"
        for alias in (*SSH_HOSTS, "gpubox-jump")
    )
    return f"""\
{hosts}    ProxyJump login
Host {" ".join(SSH_HOSTS)} gpubox-jump
    HostName 127.0.0.1
Host *
    IdentityFile {folder}/client_key
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {folder}/known_hosts
    GlobalKnownHostsFile none
    StrictHostKeyChecking yes
    # The default key exchange is several times slower.
    KexAlgorithms curve25519-sha256
"""
