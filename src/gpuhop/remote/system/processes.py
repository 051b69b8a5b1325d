"""Tell processes apart for certain, through /proc or, where there is none, `ps`."""

import contextlib
import functools
import os
import signal
from typing import Dict, Iterable, List, NamedTuple, Optional, Set

from .files import Json, read_bytes

HAS_PROC = os.path.exists("/proc/self/stat")


class Process(NamedTuple):
    """This is one live process. `born` is its start time, which tells it from a later one with the same PID."""

    pid: int
    parent: int
    group: int
    born: str


class CpuSeconds(NamedTuple):
    """This is the CPU time that a process has used, and that of the children which it has reaped."""

    own: float
    of_children: float


def identity() -> Json:
    """Return a record that names this process in a way that a reused PID or a reboot cannot imitate."""
    me = look_up(os.getpid())
    return {"host": os.uname().nodename, "boot": boot_id(), "pid": os.getpid(), "born": me.born if me else ""}


def is_alive(who: Json) -> Optional[bool]:
    """Tell whether the process with that `identity` is alive. Return None if it is on another host."""
    if who["boot"] != boot_id():
        return False if who["host"] == os.uname().nodename else None
    process = look_up(who["pid"])
    return process is not None and process.born == who["born"]


@functools.lru_cache(maxsize=1)
def boot_id() -> str:
    try:
        return read_bytes("/proc/sys/kernel/random/boot_id").decode().strip()
    except OSError:
        return _output("/usr/sbin/sysctl", "-n", "kern.bootsessionuuid").strip() or os.uname().nodename


def look_up(pid: int) -> Optional[Process]:
    """Return the process with that PID, or None if it is gone or a zombie."""
    if not HAS_PROC:
        return _ps("-p", str(pid)).get(pid)
    try:
        return parse_stat(read_bytes(f"/proc/{pid}/stat"))
    except OSError:
        return None


def parse_stat(line: bytes) -> Optional[Process]:
    """Parse the content of /proc/PID/stat. Return None for a zombie, or for a line that is cut short."""
    fields = line.rpartition(b")")[2].split()
    # A zombie with other threads is still on its way out, and holds its GPU.
    if len(fields) < 20 or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return Process(int(line.split()[0]), int(fields[1]), int(fields[2]), fields[19].decode())


def cpu_seconds(pid: int) -> CpuSeconds:
    """Return a process's CPU time, which is 0 if it is gone or there is no /proc."""
    try:
        user, system, *of_children = map(int, read_bytes(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15])
    except (OSError, ValueError):
        return CpuSeconds(0.0, 0.0)
    ticks = os.sysconf("SC_CLK_TCK")
    return CpuSeconds((user + system) / ticks, sum(of_children) / ticks)


def all_processes() -> Dict[int, Process]:
    if not HAS_PROC:
        return _ps("-A")
    found = (look_up(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return {process.pid: process for process in found if process}


def with_markers(variables: Dict[str, str], among: Iterable[int], marker_file: Optional[str] = None) -> Set[int]:
    """Return the PIDs that were started with these variables, or hold a file whose path begins with `marker_file`."""
    wanted = {os.fsencode(f"{name}={value}") for name, value in variables.items()}
    if HAS_PROC:
        return {pid for pid in among if _is_marked(pid, wanted, marker_file)}
    rows = (os.fsencode(row).split() for row in _output("ps", "axeww", "-o", "pid=,command=").splitlines())
    return {int(fields[0]) for fields in rows if wanted.issubset(fields)}.intersection(among)


def marked(
    variables: Dict[str, str], marker_file: Optional[str] = None, group: Optional[int] = None, pids: Iterable[int] = ()
) -> Set[int]:
    """Return the processes that have these marker variables or the marker file, or are in `group` or among `pids`.

    Their descendants and the rest of their process groups are included. This process's own group never is.
    """
    table = all_processes()
    found = with_markers(variables, table, marker_file).union(pid for pid in pids if pid in table)
    spared = {p.pid for p in table.values() if p.group == os.getpgrp()}
    found = found.union(p.pid for p in table.values() if p.group == group) - spared
    while True:
        groups = {table[pid].group for pid in found}
        related = {p.pid for p in table.values() if p.parent in found or p.group in groups} - found - spared
        if not related:
            return found
        found |= related


def with_descendants(pids: Set[int], among: Iterable[int]) -> Set[int]:
    """Return the processes together with their descendants among the others."""
    parents = {process.pid: process.parent for process in map(look_up, among) if process}
    found = set(pids)
    while True:
        children = {pid for pid, parent in parents.items() if parent in found} - found
        if not children:
            return found
        found |= children


def send(pids: Iterable[int], number: int) -> None:
    """Signal the processes that still exist. A negative PID names a process group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def signal_all(pids: List[int], number: int) -> None:
    """Signal the processes, and resume any that is suspended and so would not see the signal."""
    send(pids, number)
    if number != signal.SIGKILL:
        send(pids, signal.SIGCONT)


def _is_marked(pid: int, wanted: Set[bytes], marker_file: Optional[str]) -> bool:
    try:
        if wanted.issubset(read_bytes(f"/proc/{pid}/environ").split(b"\0")):
            return True
        descriptors = os.listdir(f"/proc/{pid}/fd") if marker_file else []
    except OSError:
        return False
    for fd in descriptors:
        with contextlib.suppress(OSError):
            if marker_file and os.readlink(f"/proc/{pid}/fd/{fd}").startswith(marker_file):
                return True
    return False


def _ps(*selection: str) -> Dict[int, Process]:
    columns = [word for name in ("pid", "ppid", "pgid", "stat", "lstart") for word in ("-o", name + "=")]
    rows = (row.split(None, 4) for row in _output("ps", *selection, *columns).splitlines())
    return {int(r[0]): Process(int(r[0]), int(r[1]), int(r[2]), r[4].strip()) for r in rows if r[3][0] != "Z"}


def _output(*argv: str) -> str:
    import subprocess

    environment = {"PATH": os.defpath, "LC_ALL": "C", "TZ": "UTC"}
    try:
        done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment)
    except OSError:
        return ""
    return os.fsdecode(done.stdout)
