"""Which of this machine's GPUs are free, and the user's quota."""

import contextlib
import os
import pwd
import re
from typing import Optional

from ..gpus import locks, nvidia, pool
from ..system import login
from ..system.commands import run_command
from ..system.files import Json

_QUOTA_SECONDS = 120.0
_BUSY_PERCENT = 50


def box() -> Json:
    """As a job that came now would find it."""
    login.adopt()
    gpus = pool.discover(os.environ).gpus
    if not gpus:
        return {"nodes": [], "waiting": 0, "notes": []}
    onlooker, loads = locks.GpuLocks("onlooker", os.environ), nvidia.loads()
    obstacles = onlooker.take(gpus, least=0, most=0, step=1, share=False).obstacles
    parts, holders, notes = [], [], []
    for gpu in gpus:
        obstacle = next((text for text in obstacles if text.startswith(f"GPU {gpu.label} ")), None)
        free: Optional[int] = 0
        if obstacle:
            holders.append({"who": _owner(obstacle), "what": obstacle, "gpus": 1})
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
        parts.append({"type": gpu.name or None, "free": free, "total": 1})
    node = {"name": os.uname().nodename, "state": "up", "gpus": parts, "holders": holders}
    return {"nodes": [node], "waiting": len(onlooker.queue_entries()), "notes": sorted(set(notes))}


def _owner(obstacle: str) -> Optional[str]:
    pid = re.search(r"\(pid (\d+)\)$", obstacle)
    with contextlib.suppress(OSError, KeyError):
        return pwd.getpwuid(os.stat(f"/proc/{pid.group(1)}").st_uid).pw_name if pid else None
    return None


def quota(command: str) -> str:
    answer = run_command(["bash", "-c", command], _QUOTA_SECONDS, env=login.environment() if login.is_remote else None)
    said = "\n".join(filter(None, (answer.out.rstrip(), answer.err.rstrip())))[-4000:]
    return f"{said}\n(exit code {answer.code})".lstrip("\n") if answer.code else said
