"""The agent owns one node's GPUs and processes. It knows nothing of the queue or the journal.

It takes and sends plain JSON messages, which `docs/architecture.md` lists.
"""

import contextlib
import errno
import os
from typing import Callable, Dict, List, Optional

from ..formats import paths, wording
from ..formats.errors import GpuhopError, explain
from ..formats.files import Json, known_fields
from ..formats.request import Job, Settings
from . import processes, workspace
from .devices import Devices, Slot
from .gpus import layout
from .group import Exit, Hooks, ProcessGroup
from .launcher import Environment, Launch, Spawner
from .loop import Loop
from .setup import Setup
from .survivors import START_VARIABLE, owner_name

_QUEUE_POLL_SECONDS = 0.5
_GROW_POLL_SECONDS = 2.0
_NOT_FOUND, _NOT_RUNNABLE = 127, 126
_TASK_FAULTS = (errno.ENOENT, errno.EACCES, errno.ENOTDIR, errno.E2BIG, errno.ELOOP, errno.ENAMETOOLONG)


class Agent:
    def __init__(self, loop: Loop, send: Callable[[Json], None], opening: Json) -> None:
        self._loop = loop
        self._send = send
        self._folder: str = opening["folder"]
        self._node: int = opening["node"]
        self._start: str = opening["start"]
        self._task_count: int = opening["tasks"]
        self._job = known_fields(Job, opening["job"])
        self._settings = known_fields(Settings, opening["settings"])
        self._owner = owner_name(self._job.id, self._start)
        self._workdir = workspace.workdir(self._folder, self._job)
        self._spawner = Spawner()
        self._env = self._base_environment()
        self._devices: Optional[Devices] = None
        self._running: Dict[int, ProcessGroup] = {}
        self._last_obstacles: List[str] = []
        self._closing = False
        self._left_something = bool(self._settings.setup)
        self._handlers = {"run": self._run, "release": self._release, "close": self._close}
        loop.after(0, lambda: self._guarded(self._open))

    def receive(self, message: Json) -> None:
        self._guarded(lambda: self._handlers[message["do"]](message))

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except GpuhopError as error:
            self._send({"is": "failed", "reason": str(error)})
        except OSError as error:
            self._send({"is": "failed", "reason": explain(error)})

    def _base_environment(self) -> Environment:
        # Python holds back what it prints to a file, and the log should be live.
        # With no SHLVL, a bash that descends from sshd reads ~/.bashrc.
        env = {"PYTHONUNBUFFERED": "1", "SHLVL": "1", **os.environ, **self._settings.env, "PWD": self._workdir}
        env.pop("GPUHOP_TASK", None)
        return {**env, "GPUHOP_JOB": self._job.id, START_VARIABLE: self._owner}

    def _note(self, text: str) -> None:
        self._send({"is": "note", "text": text})

    # Getting GPUs

    def _open(self) -> None:
        if not self._closing:
            self._layout = layout.plan(self._settings, self._job.kind == "sweep", os.environ)
            self._devices = Devices(self._loop, self._owner, self._settings, self._layout, self._task_count, self._note)
            self._acquire()

    def _poll(self) -> None:
        self._guarded(self._acquire)

    def _acquire(self) -> None:
        assert self._devices
        is_first = not self._devices.slots
        slots = self._devices.acquire()
        obstacles = self._devices.obstacles
        if not is_first:
            for label in sorted({slot.device.label for slot in slots}):
                self._note(f"{label} is free now, and joins the sweep")
            self._offer(slots)
        elif slots:
            if obstacles:
                self._note("passed over: " + "; ".join(obstacles))
            self._send({"is": "granted", "slots": self._layout.slots, "cores": self._layout.slot_is_core})
            self._run_setup()
        else:
            if obstacles != self._last_obstacles:
                self._last_obstacles = obstacles
                self._send({"is": "waiting", "reason": "waiting for GPUs: " + "; ".join(obstacles)})
            self._loop.after(_QUEUE_POLL_SECONDS, self._poll)

    def _offer(self, slots: List[Slot]) -> None:
        assert self._devices
        if slots:
            rows = [[s.number, s.device.number, s.device.label, bool(s.device.gpus)] for s in slots]
            self._send({"is": "slots", "slots": rows})
        if self._devices.can_grow:
            self._loop.after(_GROW_POLL_SECONDS, self._poll)

    def _release(self, message: Json) -> None:
        assert self._devices
        self._loop.cancel(self._poll)
        for number in message["devices"]:
            self._devices.release(number)

    # Setup

    def _run_setup(self) -> None:
        assert self._devices
        if not self._settings.setup:
            self._offer(self._devices.slots)
            return
        log = self._open_log(paths.setup_log(self._start, self._node))
        try:
            env = {**self._env, **self._devices.variables_for_all()}
            claims = [fd for device in self._devices.open.values() for fd in device.keep_fds]
            launch = Launch([], env, self._workdir, log, claims)
            Setup(self._loop, self._setup_ended).start(self._spawner, self._settings.setup, launch)
        finally:
            os.close(log)

    def _setup_ended(self, code: int, env: Optional[Environment]) -> None:
        assert self._devices
        if self._closing:
            return
        if env is None:
            how = f"failed with {wording.exit_code(code)}" if code else "ended by `exec`, which loses its exports"
            self._send({"is": "failed", "reason": f"setup {how}, so no task started"})
            return
        self._env = {**env, "SHLVL": "1", "PWD": self._workdir, "GPUHOP_JOB": self._job.id, START_VARIABLE: self._owner}
        self._offer(self._devices.slots)

    # Tasks

    def _run(self, message: Json) -> None:
        assert self._devices
        slot = self._devices.slots[message["slot"]]
        task: int = message["task"]
        out = f"{self._folder}/{paths.OUT}/{task}"
        with contextlib.suppress(FileExistsError):
            os.mkdir(out)
        env = {
            **self._env,
            **self._slot_variables(slot, message.get("cores")),
            **message["env"],
            "GPUHOP_OUT": out,
        }
        argv = message["argv"]
        if self._job.task_dirs:
            argv = workspace.in_own_copy(self._folder, self._job, task, argv)
        log = self._open_log(message["log"])
        try:
            pid = self._spawner.start(Launch(argv, env, self._workdir, log, slot.device.keep_fds, slot.cpus))
        except OSError as error:
            if error.errno not in _TASK_FAULTS or error.filename == self._workdir:
                raise
            os.write(log, os.fsencode(f"gpuhop: cannot run {argv[0]}: {_why_not(argv[0], error)}\n"))
            failure = Exit(_NOT_FOUND if error.errno == errno.ENOENT else _NOT_RUNNABLE, 0.0, None)
            self._loop.after(0, lambda: self._ended(slot, failure))
            return
        finally:
            os.close(log)
        self._watch(slot, task, pid)

    def _watch(self, slot: Slot, task: int, pid: int) -> None:
        hooks = Hooks(
            gone=lambda result: self._ended(slot, result),
            lingering=lambda: self._note(
                f"the command of task {task} has ended, but it left processes running (group {pid}). "
                f"{slot.device.label} stays taken until they end"
            ),
        )
        if slot.device.mps:
            hooks = hooks._replace(before_signal=slot.device.mps.detach_clients)
        marks = {START_VARIABLE: self._owner, "GPUHOP_TASK": str(task)}
        group = self._running[slot.number] = ProcessGroup(self._loop, pid, marks, self._settings.grace, hooks)
        if self._settings.task_time:
            group.limit(self._settings.task_time)

    def _slot_variables(self, slot: Slot, cores: Optional[int]) -> Environment:
        port = self._settings.env.get("MASTER_PORT") or str(slot.port.free_number())
        variables = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": port,
            "PET_NNODES": "1",
            "PET_NODE_RANK": "0",
            "PET_NPROC_PER_NODE": str(len(slot.device.gpus) or 1),
        }
        threads = cores or len(slot.cpus)
        if threads and not self._env.get("OMP_NUM_THREADS"):
            variables["OMP_NUM_THREADS"] = str(threads)
        for name in self._settings.env:
            variables.pop(name, None)
        return {**variables, **slot.device.variables}

    def _open_log(self, path: str) -> int:
        return os.open(f"{self._folder}/{path}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def _ended(self, slot: Slot, result: Exit) -> None:
        self._running.pop(slot.number, None)
        self._send({"is": "ended", "slot": slot.number, **result._asdict()})
        if self._closing and not self._running:
            self._loop.after(0, self._finish)

    # Ending

    def _close(self, message: Json) -> None:
        self._closing = True
        self._left_something = self._left_something or message["early"]
        self._loop.cancel(self._poll)
        for group in self._running.values():
            group.stop("interrupted")
        if not self._running:
            self._loop.after(0, self._finish)

    def _finish(self) -> None:
        if self._left_something:
            processes.end_all(lambda: processes.marked({START_VARIABLE: self._owner}), self._settings.grace)
        if self._devices:
            self._guarded(self._devices.release_all)
        self._send({"is": "closed"})


def _why_not(program: str, error: OSError) -> str:
    if error.errno == errno.ENOENT and "/" in program and os.path.exists(program):
        return "the interpreter on its #! line is missing, or the file has Windows line endings"
    if error.errno == errno.ENOENT and " " in program:
        return "command not found. No shell reads this command; for one, write: -- bash -c 'COMMAND'"
    return str(error.strerror)
