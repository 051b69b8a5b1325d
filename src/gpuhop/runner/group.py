"""A running task: one process group, watched until the last of it is gone."""

import os
import signal
import time
from typing import Callable, Dict, NamedTuple, Optional, Set

from . import processes
from .loop import Loop

_POLL_SECONDS = 0.05
_LINGER_NOTICE_SECONDS = 5.0


class Exit(NamedTuple):
    code: int
    seconds: float
    stopped: Optional[str]  # Why it was told to stop, if it was.


class Hooks(NamedTuple):
    gone: Callable[[Exit], None]
    lingering: Callable[[], None] = lambda: None
    before_signal: Callable[[Set[int]], None] = lambda pids: None
    is_wrapped: bool = False  # The leader is a container runtime.


class ProcessGroup:
    def __init__(self, loop: Loop, pid: int, marks: Dict[str, str], grace: float, hooks: Hooks) -> None:
        """`marks` are variables by which members that left the group, as torchrun's do, are found."""
        self._loop = loop
        self._pid = pid
        self._marks = marks
        self._grace = grace
        self._hooks = hooks
        self._began = time.monotonic()
        self._code: Optional[int] = None
        self._stopped: Optional[str] = None
        self._signalled = False
        self._killed = False
        self._is_gone = False
        loop.on_exit(pid, self._leader_exited)

    def limit(self, seconds: float) -> None:
        self._loop.after(seconds, self._time_is_up)

    def stop(self, why: str, first: int = signal.SIGTERM) -> None:
        """A signal now, KILL after the grace period."""
        if self._stopped is None:
            self._stopped = why
        if not self._is_gone:
            self._terminate(first)

    def _time_is_up(self) -> None:
        self.stop("timeout")

    def _terminate(self, first: int = signal.SIGTERM) -> None:
        if not self._signalled:
            self._signalled = True
            self._signal(first)
            self._loop.after(self._grace, self._kill)

    def _kill(self) -> None:
        self._killed = True
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        members = self._members()
        if number in (signal.SIGTERM, signal.SIGKILL):  # A task that is asked to save still needs its GPU.
            self._hooks.before_signal(members)
        inside = processes.carrying(self._marks, members) if self._hooks.is_wrapped else None
        if inside and number != signal.SIGKILL:
            # The runtime would pass the signal on a second time, or end the container at once.
            processes.signal_all(inside, number)
            return
        strays = [p.pid for p in map(processes.look_up, members) if p and p.group != self._pid]
        processes.signal_all([-self._pid] + strays, number)

    def _members(self) -> Set[int]:
        return processes.marked(self._marks, group=self._pid)

    def _leader_exited(self, code: int) -> None:
        self._code = code
        # What a failed command leaves behind is stopped. After a success it may be the work itself.
        if code and (self._group_exists() or (self._loop.may_have_orphans() and self._members())):
            self._terminate()
        elif not self._signalled:
            self._loop.after(_LINGER_NOTICE_SECONDS, self._hooks.lingering)
        self._check()

    def _check(self) -> None:
        if self._members() if self._signalled else self._group_exists():
            if self._killed:
                self._kill()  # Again, for what was forked meanwhile.
            self._loop.after(_POLL_SECONDS, self._check)
            return
        for timer in (self._time_is_up, self._kill, self._hooks.lingering):
            self._loop.cancel(timer)
        assert self._code is not None
        self._is_gone = True
        self._hooks.gone(Exit(self._code, time.monotonic() - self._began, self._stopped))

    def _group_exists(self) -> bool:
        try:
            os.killpg(self._pid, 0)
        except (ProcessLookupError, PermissionError):
            return False
        return True
