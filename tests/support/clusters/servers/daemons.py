"""Starts and stops servers. Each has its own PID namespace, so stopping it ends all that it spawned.

Servers are recorded in files and are nobody's children, so any process can stop or restart them.
"""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

from . import cgroups
from .commands import run
from .layout import NODES, Layout, write

PATIENCE_SECONDS = 90


class ServerError(RuntimeError):
    pass


def start(
    layout: Layout,
    name: str,
    script: list[str],
    hostname: str = "localhost",
    own_cgroups: bool = False,
    own_network: bool = False,
) -> None:
    """Runs the shell lines as a pretend machine with its own host name, mounts and processes."""
    if pid(layout, name):
        return
    inside = [f"hostname {hostname}", f"mount --bind {layout.root}/hosts /etc/hosts"]
    outside = [f"exec >>{layout.log(name)} 2>&1 </dev/null", "umask 022"]
    namespaces = "--pid --mount --uts" + " --net" * own_network
    enter = f"nsenter --net --target {pid(layout, 'network')} " if layout.is_awkward and name in NODES else ""
    if own_cgroups:
        outside += [f"echo $$ >{folder}/cgroup.procs" for folder in cgroups.create(layout, name)]
        inside += cgroups.remount_lines(layout)
        namespaces += " --cgroup"
    boot = write(layout.root / "boot" / f"{name}.sh", inside + script)
    outside += [
        f"setsid {enter}unshare {namespaces} --mount-proc --kill-child tini -- sh -e {boot} &",
        f"cat /proc/$!/stat >{_record(layout, name)}",
    ]
    run("setsid", "--wait", "sh", "-ec", "\n".join(outside), check=False)


def stop(layout: Layout, name: str) -> None:
    """Kills the server at once, as a power cut would."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while unshare := pid(layout, name):
        # Its one child is the namespace's init, and it exits only when the namespace is empty.
        for init in run("ps", "-o", "pid=", "--ppid", unshare, check=False).stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(init), signal.SIGKILL)
        if time.monotonic() > deadline:
            raise ServerError(f"{name} (process {unshare}) did not stop")
        time.sleep(0.02)
    cgroups.remove(layout, name)
    _record(layout, name).unlink(missing_ok=True)


def names(layout: Layout) -> list[str]:
    return sorted(script.stem for script in layout.root.glob("boot/*.sh"))


def pid(layout: Layout, name: str) -> int | None:
    """The server's outermost process, if it still runs. The start time rules out a reused number."""
    try:
        recorded = _record(layout, name).read_text()
        number = int(recorded.partition(" ")[0])
        current = Path(f"/proc/{number}/stat").read_text()
    except (OSError, ValueError):
        return None
    then, now = (stat.rpartition(")")[2].split() for stat in (recorded, current))
    state, start_time = 0, 19
    return number if now[state] != "Z" and now[start_time] == then[start_time] else None


def wait_until(layout: Layout, name: str, ready: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not ready():
        running = pid(layout, name)
        if not running or time.monotonic() > deadline:
            problem = f"was not ready after {PATIENCE_SECONDS} s" if running else "exited"
            log = layout.log(name).read_text(errors="replace")[-6000:]
            raise ServerError(f"{name} {problem}. Its log ends:\n{log}")
        time.sleep(0.1)


def wait_for_port(layout: Layout, name: str) -> None:
    address = layout.address(name) if name in (*NODES, "slurmctld") else "127.0.0.1"

    def accepts() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((address, layout.ports[name])) == 0

    wait_until(layout, name, accepts)


def _record(layout: Layout, name: str) -> Path:
    return layout.root / "boot" / f"{name}.stat"
