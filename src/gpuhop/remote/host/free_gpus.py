"""These endpoints report which of this machine's GPUs are free, and the user's quota."""

import contextlib
import os
import pwd
import re
from typing import Optional

from ..gpus import locks, nvidia, pool
from ..gpus.capacity import Capacity, Gpus, Holder, Node, by_type, of_nodes
from ..system import login, wire
from ..system.commands import run_command

_QUOTA_SECONDS = 120.0
_BUSY_PERCENT = 50


@wire.endpoint
def machine_capacity() -> Capacity:
    """Return this machine's GPUs and their holders, as a job that started now would find them."""
    login.adopt()
    gpus = pool.discover(os.environ).gpus
    if not gpus:
        return of_nodes([], 0, [])
    gpu_locks, loads = locks.GpuLocks("onlooker", os.environ), nvidia.loads()
    obstacles = gpu_locks.take(gpus, least=0, most=0, step=1, share=False, are_own=False).obstacles
    parts, holders, notes = [], [], []
    for gpu in gpus:
        obstacle = next((text for text in obstacles if text.startswith(f"GPU {gpu.label} ")), None)
        free: Optional[int] = 0
        if obstacle:
            holders.append(Holder(_owner(obstacle), obstacle, 1))
        elif gpu.card and gpu.card.mode == "prohibited":
            notes.append(f"GPU {gpu.label} is set to allow no computing")
        elif not gpu.is_whole_card:
            free = None
            notes.append("only gpuhop's own jobs can be seen on a MIG slice, or on a GPU that nvidia-smi does not list")
        elif gpu.key in loads and (loads[gpu.key].percent or 0) > _BUSY_PERCENT:
            free = None
            notes.append(f"GPU {gpu.label} is busy, and the driver does not say with what")
        else:
            free = 1
        parts.append(Gpus(gpu.name or None, free, 1))
    node = Node(os.uname().nodename, "up", by_type(parts), holders=holders)
    return of_nodes([node], len(gpu_locks.queue_entries()), sorted(set(notes)))


def _owner(obstacle: str) -> Optional[str]:
    """Return the user whose process a description of a busy GPU names, if any."""
    pid = re.search(r"\(pid (\d+)\)$", obstacle)
    with contextlib.suppress(OSError, KeyError):
        return pwd.getpwuid(os.stat(f"/proc/{pid.group(1)}").st_uid).pw_name if pid else None
    return None


@wire.endpoint
def quota(command: str) -> str:
    """Run a quota command, and return the end of its output, with its exit code if it failed."""
    done = run_command(["bash", "-c", command], _QUOTA_SECONDS, env=login.environment() if login.is_remote else None)
    output = "\n".join(filter(None, (done.out.rstrip(), done.err.rstrip())))[-4000:]
    return f"{output}\n(exit code {done.code})".lstrip("\n") if done.code else output
