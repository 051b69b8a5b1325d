"""Keep gpuhop jobs off each other's GPUs, with locks on node-local disk that tasks inherit."""

import contextlib
import fcntl
import os
import re
import time
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence, Set

from ...formats.errors import GpuhopError
from ...formats.files import dumps, loads
from . import nvidia
from .pool import Gpu

_TICKET_LIFE_SECONDS = 10.0


class Grant(NamedTuple):
    gpus: List[Gpu]
    obstacles: List[str]  # Why the others could not be had.


class Claims:
    """Every holder has a shared lock. A GPU is free if an exclusive one can be had for a moment."""

    def __init__(self, job_id: str, environ: Mapping[str, str]) -> None:
        self._job_id = job_id
        self._folder = environ.get("GPUHOP_LOCK_DIR") or "/tmp/gpuhop-locks"
        # Two allocations on a node can both see a GPU 0, and a job inside a task divides that task's GPUs.
        enclosing = [environ.get(name, "") for name in ("SLURM_JOB_ID", "GPUHOP_JOB")]
        self._scope = _plain("+".join([os.uname().nodename] + enclosing))
        self._ticket = f"{self._scope}.waits.{time.time():.6f}.{job_id}"
        self._held: Dict[str, int] = {}
        with contextlib.suppress(FileExistsError):
            os.makedirs(self._folder)
            os.chmod(self._folder, 0o1777)

    def take(self, candidates: Sequence[Gpu], least: int, most: int, step: int, share: bool) -> Grant:
        """Between `least` and `most` more GPUs, in multiples of `step`; or none."""
        wanted = [gpu for gpu in candidates if gpu.key not in self._held]
        # No lock is held while nvidia-smi, which can be slow, is asked.
        blocked = self._held_by_others(wanted)
        if share or len(wanted) - len(blocked) >= least:
            blocked.update(_foreign_work([gpu for gpu in wanted if gpu.key not in blocked]))
        if not share:
            blocked.update(self._owed_to_earlier_jobs({gpu.key for gpu in wanted}.difference(blocked)))
        usable = sorted((gpu for gpu in wanted if share or gpu.key not in blocked), key=lambda gpu: gpu.key in blocked)
        taken: List[Gpu] = []
        for gpu in usable if len(usable) >= least else []:
            if len(taken) < most and self._lock(gpu, share):
                taken.append(gpu)
        kept = len(taken) // step * step if len(taken) >= least else 0
        self.release(taken[kept:])
        return Grant(
            taken[:kept], [f"GPU {g.label} {blocked[g.key]}" for g in wanted if g.key in blocked and not share]
        )

    def descriptors(self, gpus: Sequence[Gpu]) -> List[int]:
        return [self._held[gpu.key] for gpu in gpus]

    def release(self, gpus: Sequence[Gpu]) -> None:
        for gpu in gpus:
            fd = self._held.pop(gpu.key)
            fcntl.flock(fd, fcntl.LOCK_UN)  # Closing would not do if a daemon of the task's kept a copy.
            os.close(fd)

    def stand_in_line(self, candidates: Sequence[Gpu], least: int) -> None:
        """Tell later jobs what this one waits for. The ticket lapses unless this is repeated."""
        with contextlib.suppress(OSError):
            fd = self._open(self._ticket)
            os.write(fd, dumps({"keys": [gpu.key for gpu in candidates], "least": least}))
            os.close(fd)

    def leave_line(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._folder, self._ticket))

    def _held_by_others(self, gpus: Sequence[Gpu]) -> Dict[str, str]:
        held = {}
        for gpu in gpus:
            fd = self._open_lock(gpu)
            if not _try_lock(fd):
                held[gpu.key] = _holder(fd)
            os.close(fd)
        return held

    def _lock(self, gpu: Gpu, share: bool) -> bool:
        fd = self._open_lock(gpu)
        if not share and not _try_lock(fd):
            os.close(fd)
            return False
        fcntl.flock(fd, fcntl.LOCK_SH)
        with contextlib.suppress(OSError):
            os.pwrite(fd, self._job_id.encode().ljust(32), 0)
        self._held[gpu.key] = fd
        return True

    def _owed_to_earlier_jobs(self, free: Set[str]) -> Dict[str, str]:
        """An earlier job goes first if it could start now. One that could not holds nobody up."""
        owed: Dict[str, str] = {}
        for name in sorted(os.listdir(self._folder)):
            if not name.startswith(self._scope + ".waits.") or (name >= self._ticket and not self._held):
                continue
            path = os.path.join(self._folder, name)
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(path, "rb") as file:
                if time.time() - os.fstat(file.fileno()).st_mtime > _TICKET_LIFE_SECONDS:
                    os.unlink(path)
                    continue
                ticket = loads(file.readline())
                keys = [key for key in ticket["keys"] if key in free and key not in owed][: ticket["least"]]
                if len(keys) == ticket["least"]:
                    owed.update(dict.fromkeys(keys, f"is promised to gpuhop job {name.rpartition('.')[2]}"))
        return owed

    def _open_lock(self, gpu: Gpu) -> int:
        try:
            return self._open(f"{self._scope}.{_plain(gpu.key)}")
        except OSError as error:
            raise GpuhopError(
                f"cannot claim GPU {gpu.label}: {error.filename}: {error.strerror}. "
                "Set GPUHOP_LOCK_DIR to a folder on a local disk"
            ) from None

    def _open(self, name: str) -> int:
        """Open to every user. O_CREAT is refused on another user's file in a sticky folder, so try without."""
        path = os.path.join(self._folder, name)
        flags = os.O_RDWR | os.O_NOFOLLOW
        with contextlib.suppress(FileExistsError):
            fd = os.open(path, flags | os.O_CREAT | os.O_EXCL)
            os.fchmod(fd, 0o666)
            return fd
        return os.open(path, flags)


def _plain(text: str) -> str:
    return re.sub(r"[^\w+-]", "_", text)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _holder(fd: int) -> str:
    job_id = _plain(os.pread(fd, 32, 0).decode("ascii", "replace").strip())
    return f"is held by gpuhop job {job_id}" if job_id else "is held by another gpuhop job"


def _foreign_work(gpus: Sequence[Gpu]) -> Dict[str, str]:
    keys = {gpu.key for gpu in gpus if gpu.is_whole_card}
    return {
        work.uuid: f"is in use by {_describe(work.program, work.pid)}"
        for work in (nvidia.computations() if keys else [])
        if work.uuid in keys
    }


def _describe(program: str, pid: Optional[int]) -> str:
    return (program or "another program") + (f" (pid {pid})" if pid else "")
