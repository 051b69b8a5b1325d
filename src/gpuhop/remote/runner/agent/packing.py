"""This is the agent's part of `--per-gpu auto`: it sends readings, and tells which tasks ran out of memory."""

import os
import signal
import sys
import time
from collections import Counter
from typing import Callable, Dict, List, Optional, Set

from ...jobdir import paths
from ...jobdir.packing import Limit
from ...system import processes
from ...system.link import start_linked
from ...system.loop import Loop
from ...system.spawn import Launch
from .. import messages
from ..messages import AgentConfig, RunTask, TaskEnded
from . import out_of_memory
from .devices import Devices
from .tasks import NodeTasks
from .usage_helper import Answer, Occupant, Request

_QUICKEST_SECONDS, _SLOWEST_SECONDS = 0.05, 1.0
_READINGS_PER_AGE = 50  # That of the youngest task.
# The pause, over the time that a reading takes, rises by one each second. So reading soon takes a sixteenth of a core.
_FIRST_PAUSE_PER_EFFORT, _PAUSE_PER_EFFORT = 2, 15
_FIRST_READING_SECONDS = 5.0
_LONGEST_READING_SECONDS = 30.0


class _Running:
    """This is a task that has not ended yet."""

    def __init__(self, message: RunTask) -> None:
        self.task = message.task
        self.log = message.log
        self.began = time.monotonic()
        self.kills_before = out_of_memory.kills_on_host()
        self.error_files: Set[str] = set()
        self.shared_files: Set[str] = set()  # Those of them that other tasks write to as well.


class NodePacking:
    """This asks the helper process for one reading after another. Tasks go on whether or not it answers."""

    def __init__(
        self, loop: Loop, config: AgentConfig, devices: Devices, tasks: NodeTasks, send: Callable[[object], None]
    ) -> None:
        """Start the helper, and ask for the first reading."""
        self._loop = loop
        self._config = config
        self._devices = devices
        self._tasks = tasks
        self._send = send
        self._running: Dict[int, _Running] = {}  # By slot.
        self._began = time.monotonic()
        self._has_answered = False
        self._after_first: Optional[Callable[[], None]] = None
        argv = [sys.executable, "-I", "-S", f"{config.folder}/{paths.RUNNER}", "usage"]
        self._pid, self._link = start_linked(loop, Launch(argv, dict(os.environ), "/", 2), self._answered)
        loop.on_exit(self._pid, self._helper_exited)
        self._ask()

    def after_first_reading(self, then: Callable[[], None]) -> None:
        """Call `then` once it is known what the GPUs hold without any task, or when that takes too long."""
        self._after_first = then
        self._loop.after(0 if self._has_answered or not self._pid else _FIRST_READING_SECONDS, self._go_on)

    def started(self, message: RunTask) -> None:
        self._running[message.slot] = _Running(message)

    def with_findings(self, ended: TaskEnded) -> TaskEnded:
        """Return a task's ending with the limit that it has hit, if neighbours can bring that about."""
        running = self._running.pop(ended.slot)
        # Another task's error must not undo this one's success.
        files = running.error_files - running.shared_files if ended.outcome == "succeeded" else running.error_files
        outputs = [f"{self._config.folder}/{running.log}", *sorted(files)]
        limit = (
            Limit.TASK_TIME if ended.outcome == "timeout" else out_of_memory.find(ended, outputs, running.kills_before)
        )
        return ended._replace(limit=limit, has_idle_worker=ended.slot in self._tasks.idle_workers())

    def close(self) -> None:
        self._loop.cancel(self._ask)
        self._loop.cancel(self._go_on)
        self._loop.cancel(self._give_up_reading)
        pid, self._pid = self._pid, 0
        if pid:
            processes.send([-pid], signal.SIGKILL)

    def _go_on(self) -> None:
        then, self._after_first = self._after_first, None
        if then:
            then()

    def _ask(self) -> None:
        devices = [(number, [gpu.key for gpu in device.gpus]) for number, device in self._devices.open.items()]
        self._asked_at = time.monotonic()
        self._loop.after(_LONGEST_READING_SECONDS, self._give_up_reading)
        self._link.send(Request(devices, self._occupants(), self._config.settings.mem))

    def _occupants(self) -> List[Occupant]:
        found = []
        for slot, leader in {**self._tasks.idle_workers(), **self._tasks.leaders()}.items():
            task = None if self._tasks.keeps_workers or slot not in self._running else self._running[slot].task
            found.append(Occupant(slot, self._devices.slots[slot].device.number, task, leader))
        return found

    def _answered(self, answer: Answer) -> None:
        if not self._pid:
            return
        now = time.monotonic()
        effort = now - self._asked_at if self._has_answered else 0.0  # The first includes the helper's start.
        age = min((now - running.began for running in self._running.values()), default=_SLOWEST_SECONDS)
        pause = min(max(age / _READINGS_PER_AGE, _QUICKEST_SECONDS), _SLOWEST_SECONDS)
        pause_per_effort = min(_FIRST_PAUSE_PER_EFFORT + now - self._began, _PAUSE_PER_EFFORT)
        self._loop.after(max(pause, pause_per_effort * effort), self._ask)
        self._loop.cancel(self._give_up_reading)
        self._note_error_files(answer)
        self._has_answered = True
        self._send(messages.UsageRead(answer.reading))
        self._go_on()

    def _note_error_files(self, answer: Answer) -> None:
        writers = Counter(path for _, path in answer.error_files)
        for occupant, path in answer.error_files:
            running = self._running.get(occupant.slot)
            if running and running.task == occupant.task:
                running.error_files.add(path)
                if writers[path] > 1:
                    running.shared_files.add(path)

    def _give_up_reading(self) -> None:
        """Have the coordinator forget the last reading. If the helper answers after all, readings go on."""
        self._send(messages.Notice("--per-gpu auto can no longer read memory and CPUs, and goes by progress alone"))
        self._send(messages.UsageRead(None))
        self._go_on()

    def _helper_exited(self, code: int) -> None:
        if self._pid:
            self._pid = 0
            self._loop.cancel(self._ask)
            self._loop.after(0, self._give_up_reading)
