"""Slurm's daemons: munge, the accounting database, the controller and the nodes."""

import subprocess

from . import awkward, daemons, machines, slurm_config
from .commands import run
from .layout import NODES, SLURM_LOGINS, Layout


def start(layout: Layout) -> None:
    _start_munge(layout)
    if layout.is_awkward:
        awkward.start_network(layout)
    else:
        _start_database(layout)
        _start_accounting(layout)
    start_controller(layout)
    for node in NODES:
        start_node(layout, node)
    for node in NODES:
        wait_for_node(layout, node)


def execute(layout: Layout, *argv: object, check: bool = True) -> subprocess.CompletedProcess[str]:
    # Under the controller's host name, so that srun listens where the nodes reach it, and with its version of Slurm.
    enter = ("nsenter", "--uts", *["--mount"] * layout.is_awkward, "--target", daemons.pid(layout, "munge"))
    return run(*enter, *argv, check=check, env={"SLURM_CONF": str(layout.slurm_conf)})


def start_controller(layout: Layout) -> None:
    script = [*awkward.boot_lines(layout), _exec(layout, "slurmctld -D")]
    daemons.start(layout, "slurmctld", script, hostname=slurm_config.controller(layout))
    daemons.wait_for_port(layout, "slurmctld")
    daemons.wait_until(layout, "slurmctld", lambda: execute(layout, "sinfo", check=False).returncode == 0)


def stop_controller(layout: Layout) -> None:
    """Lets it save its state first, so that it remembers every job when it is back."""
    if daemons.pid(layout, "slurmctld"):
        execute(layout, "scontrol", "shutdown", "slurmctld")
        daemons.wait_until(layout, "slurmctld", lambda: not daemons.pid(layout, "slurmctld"))


def start_node(layout: Layout, node: str) -> None:
    script = [
        *awkward.boot_lines(layout),
        *machines.own_disk(layout, node),
        *machines.with_apptainer(layout),
        *machines.change_programs(without=machines.CONTAINER_ENGINES),
        "mkdir /run/slurmd",
        _exec(layout, f"slurmd -D -N {node}"),
    ]
    daemons.start(layout, node, script, hostname=node, own_cgroups=not layout.is_awkward)


def wait_for_node(layout: Layout, node: str) -> None:
    daemons.wait_for_port(layout, node)
    daemons.wait_until(layout, node, lambda: _has_registered(layout, node))


def _has_registered(layout: Layout, node: str) -> bool:
    state = execute(layout, "sinfo", "--noheader", "--partition=gpu", f"--nodes={node}", "--format=%T").stdout.strip()
    return bool(state) and not state.startswith(("down", "unknown")) and not state.endswith("*")


def _exec(layout: Layout, command: str) -> str:
    return f"SLURM_CONF={layout.slurm_conf} exec {command}"


def _start_munge(layout: Layout) -> None:
    socket = slurm_config.munge_socket(layout)
    files = " ".join(f"--{kind}-file={socket.with_suffix('.' + kind)}" for kind in ("key", "pid", "seed"))
    script = [*awkward.boot_lines(layout), f"exec munged --foreground --force --socket={socket} {files}"]
    daemons.start(layout, "munge", script, hostname=slurm_config.controller(layout))
    daemons.wait_until(layout, "munge", socket.exists)


def _start_database(layout: Layout) -> None:
    folder = layout.slurm_conf.parent
    options = (
        f"--no-defaults --user=root --datadir={folder}/database --skip-name-resolve"
        " --innodb-log-file-size=8M --innodb-flush-log-at-trx-commit=0 --debug-no-sync"
    )
    listen = f"--bind-address=127.0.0.1 --port={layout.ports['mariadb']} --socket={folder}/database.sock"
    script = [
        *machines.empty("/tmp"),  # Two servers that share it delete each other's temporary tables.
        f"mariadb-install-db {options} --skip-test-db",
        f"exec mariadbd {options} {listen} --init-file={folder}/grant.sql",
    ]
    daemons.start(layout, "mariadb", script)
    daemons.wait_for_port(layout, "mariadb")


def _start_accounting(layout: Layout) -> None:
    daemons.start(layout, "slurmdbd", [_exec(layout, "slurmdbd -D")])
    daemons.wait_for_port(layout, "slurmdbd")
    members = ",".join(map(layout.user, SLURM_LOGINS))
    for record in (["cluster", "test"], ["account", "lab"], ["user", members, "account=lab"]):
        execute(layout, "sacctmgr", "--immediate", "add", *record)
