"""This module keeps gpuhop jobs off each other's GPUs, with locks on node-local disk that tasks inherit."""

import contextlib
import fcntl
import os
import re
import socket
import time
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence, Set

from ..system.errors import GpuhopError
from ..system.files import Json, dumps, loads
from . import lock_files, lock_sockets, nvidia
from .pool import Gpu

_QUEUE_ENTRY_LIFE_SECONDS = 10.0
_LOCK_TRIES = 20


class _Lock(NamedTuple):
    """These are the file lock and the socket lock on one GPU.

    Either lock is enough. The file's is the one that the first release's runners know.
    """

    fd: Optional[int]
    socket: Optional[socket.socket]


class Grant(NamedTuple):
    """This is the result of `GpuLocks.take`."""

    gpus: List[Gpu]
    obstacles: List[str]  # Why the others could not be had.
    remarks: List[str]  # What else computes on those that were taken.


class GpuLocks:
    """This holds one job's GPU locks, and its entry in the queue of jobs that wait.

    Every holder has a shared lock. A GPU is free if an exclusive one can be had for a moment.
    """

    def __init__(self, job_id: str, environ: Mapping[str, str], allocation_id: str = "") -> None:
        self._job_id = job_id
        self._folder = environ.get("GPUHOP_LOCK_DIR") or "/tmp/gpuhop-locks"
        # Two allocations on a node can both see a GPU 0, and a job inside a task divides that task's GPUs.
        enclosing = [allocation_id or environ.get("SLURM_JOB_ID", ""), environ.get("GPUHOP_JOB", "")]
        self._scope = _sanitize("+".join([os.uname().nodename] + enclosing))
        self._queue_entry = f"{self._scope}.waits.{time.time():.6f}.{job_id}"
        self._held: Dict[str, _Lock] = {}
        self._promised_since: Dict[str, float] = {}

    def take(self, candidates: Sequence[Gpu], least: int, most: int, step: int, share: bool, are_own: bool) -> Grant:
        """Lock between `least` and `most` more GPUs, in multiples of `step`, or else none.

        With `share`, GPUs that others use may be taken too, after the free ones. `are_own` says that a scheduler has
        given the candidates to the job. Then another program's process, which may never end, is no obstacle.
        """
        wanted = [gpu for gpu in candidates if gpu.key not in self._held]
        # No lock is held while nvidia-smi, which can be slow, is asked.
        blocked = self._held_by_others(wanted)
        busy = {}
        if share or len(wanted) - len(blocked) >= least:
            busy = _used_by_other_programs([gpu for gpu in wanted if gpu.key not in blocked])
        if not are_own:
            blocked.update(busy)
        if not share:
            blocked.update(self._owed_to_earlier_jobs({gpu.key for gpu in wanted}.difference(blocked)))
        usable = [gpu for gpu in wanted if share or gpu.key not in blocked]
        usable.sort(key=lambda gpu: gpu.key in blocked or gpu.key in busy)
        taken: List[Gpu] = []
        if len(usable) >= least:
            for gpu in usable:
                if len(taken) < most and self._lock(gpu, share):
                    taken.append(gpu)
        kept = len(taken) // step * step if len(taken) >= least else 0
        self.release(taken[kept:])
        obstacles = [] if share else [f"GPU {gpu.label} {blocked[gpu.key]}" for gpu in wanted if gpu.key in blocked]
        remarks = [f"GPU {gpu.label} {busy[gpu.key]}" for gpu in taken[:kept] if gpu.key in busy and not share]
        return Grant(taken[:kept], obstacles, remarks)

    def descriptors(self, gpus: Sequence[Gpu]) -> List[int]:
        """Return the descriptors of these GPUs' locks, for tasks to inherit."""
        locks = [self._held[gpu.key] for gpu in gpus]
        file_fds = [lock.fd for lock in locks if lock.fd is not None]
        socket_fds = [lock.socket.fileno() for lock in locks if lock.socket]
        return file_fds + socket_fds

    def release(self, gpus: Sequence[Gpu]) -> None:
        for gpu in gpus:
            lock = self._held.pop(gpu.key)
            if lock.socket:
                lock_sockets.release(lock.socket)
            if lock.fd is not None:
                fcntl.flock(lock.fd, fcntl.LOCK_UN)  # Closing would not do if a daemon of the task's kept a copy.
                os.close(lock.fd)

    def enqueue(self, candidates: Sequence[Gpu], least: int) -> None:
        """Tell later jobs what this one waits for. The queue entry expires unless this is repeated."""
        fd = lock_files.open_file(self._folder, self._queue_entry, create=True)
        if fd is not None:
            lock_files.write(fd, dumps({"keys": [gpu.key for gpu in candidates], "least": least}))
            os.close(fd)

    def dequeue(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._folder, self._queue_entry))

    def queue_entries(self) -> Dict[str, Json]:
        """Return the queue entries of the jobs that wait, by name, oldest first."""
        names = [name for name in lock_files.names(self._folder) if name.startswith(self._scope + ".waits.")]
        return {name: entry for name, entry in zip(names, map(self._read_queue_entry, names)) if entry}

    def _read_queue_entry(self, name: str) -> Optional[Json]:
        """Return a queue entry, or None if it is malformed or has expired. An expired one is removed."""
        fd = lock_files.open_file(self._folder, name, create=False)
        if fd is None:
            return None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(fd, "rb") as file:
            if abs(time.time() - os.fstat(fd).st_mtime) > _QUEUE_ENTRY_LIFE_SECONDS:
                os.unlink(os.path.join(self._folder, name))
                return None
            entry = loads(file.readline(lock_files.LARGEST_BYTES))
            if isinstance(entry["least"], int):
                return {"keys": list(map(str, entry["keys"])), "least": entry["least"]}
        return None

    def _held_by_others(self, gpus: Sequence[Gpu]) -> Dict[str, str]:
        """Return, by key, a phrase that names the holder of each GPU that another job has locked."""
        by_socket, removed = lock_sockets.holders(), lock_files.removed_but_held(self._folder)
        held = {}
        for gpu in gpus:
            holder = next(iter(by_socket.get(self._socket_name(gpu), ())), None) or removed.get(self._file_name(gpu))
            fd = lock_files.open_file(self._folder, self._file_name(gpu), create=True)
            if fd is not None:
                if holder is None and _is_held_by_a_job(fd):
                    holder = os.fsdecode(os.pread(fd, 32, 0))
                os.close(fd)
            elif holder is None and lock_files.is_held_by_a_runner(self._folder, self._file_name(gpu)):
                holder = ""
            if holder is not None:
                job_id = _sanitize(holder.strip(" \0"))
                held[gpu.key] = f"is held by gpuhop job {job_id}" if job_id else "is held by another gpuhop job"
        return held

    def _lock(self, gpu: Gpu, share: bool) -> bool:
        """Take a GPU's two locks. Return False if another job got there first."""
        fd = lock_files.open_file(self._folder, self._file_name(gpu), create=True)
        if fd is not None and not share and _is_held_by_a_job(fd):
            os.close(fd)
            return False
        lock = self._held[gpu.key] = _Lock(fd, lock_sockets.hold(self._socket_name(gpu), self._job_id))
        if fd is None and lock.socket is None:
            raise GpuhopError(
                f"cannot lock GPU {gpu.label}: {self._folder}/{self._file_name(gpu)} cannot be used. "
                "Set GPUHOP_LOCK_DIR to a folder on a local disk"
            )
        if not share and len(lock_sockets.holders().get(self._socket_name(gpu), ())) > 1:
            self.release([gpu])
            return False
        if fd is not None and _lock_shared(fd):
            lock_files.write(fd, self._job_id.encode().ljust(32))
        return True

    def _owed_to_earlier_jobs(self, free: Set[str]) -> Dict[str, str]:
        """Return the free GPUs that must be left to jobs that wait, by key, each with the reason.

        An earlier job goes first if it could start now. One that could not holds nobody up.
        """
        owed: Dict[str, str] = {}
        for name, entry in self.queue_entries().items():
            keys = [key for key in entry["keys"] if key in free and key not in owed][: entry["least"]]
            if len(keys) == entry["least"] and (name < self._queue_entry or self._held):
                owed.update(dict.fromkeys(keys, f"is promised to gpuhop job {_sanitize(name.rpartition('.')[2])}"))
        # A job takes a free GPU within a second, so a queue entry that goes on asking for one belongs to no job.
        now = time.monotonic()
        self._promised_since = {key: self._promised_since.get(key, now) for key in owed}
        return {key: why for key, why in owed.items() if now - self._promised_since[key] < _QUEUE_ENTRY_LIFE_SECONDS}

    def _file_name(self, gpu: Gpu) -> str:
        return f"{self._scope}.{_sanitize(gpu.key)}"

    def _socket_name(self, gpu: Gpu) -> str:
        return lock_sockets.lock_name(os.path.join(self._folder, self._file_name(gpu)))


def _sanitize(text: str) -> str:
    """Replace the characters that are not safe in a lock's name."""
    return re.sub(r"[^\w+-]", "_", text)


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _lock_shared(fd: int) -> bool:
    """Take a shared lock, and tell whether that worked.

    It is retried, since another job has the exclusive lock only for a moment.
    """
    for _ in range(_LOCK_TRIES):
        if _try_lock(fd, fcntl.LOCK_SH):
            return True
        time.sleep(0.01)
    return False


def _is_held_by_a_job(fd: int) -> bool:
    """Tell whether a gpuhop job holds the file's lock. A file that was free is left locked exclusively."""
    for _ in range(_LOCK_TRIES):
        if _try_lock(fd, fcntl.LOCK_EX):
            return False
        if _try_lock(fd, fcntl.LOCK_SH):
            fcntl.flock(fd, fcntl.LOCK_UN)
            holder_pids = [lock.pid for lock in lock_files.shared_locks() if lock.inode == os.fstat(fd).st_ino]
            return not (holder_pids and all(map(lock_files.is_another_program, holder_pids)))
        time.sleep(0.01)
    return False


def _used_by_other_programs(gpus: Sequence[Gpu]) -> Dict[str, str]:
    """Return, by key, a phrase that names the program on each GPU that is computing."""
    keys = {gpu.key for gpu in gpus if gpu.is_whole_card}
    if not keys:
        return {}
    return {
        work.uuid: f"is in use by {_describe(work.program, work.pid)}"
        for work in nvidia.computations()
        if work.uuid in keys
    }


def _describe(program: str, pid: Optional[int]) -> str:
    return (program or "another program") + (f" (pid {pid})" if pid else "")
