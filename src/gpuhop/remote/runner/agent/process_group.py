"""A running task is one process group, which is monitored until its last process is gone."""

import os
import signal
import time
from typing import Callable, Collection, Dict, NamedTuple, Optional, Set

from ...stopping import shutdown
from ...system import processes
from ...system.loop import Loop

_POLL_SECONDS = 0.05
_LINGER_NOTICE_SECONDS = 5.0
_FLUSH_SECONDS = 1.0  # For a `tee` that a script has sent its output through.


class Exit(NamedTuple):
    """This says how a process group ended. The code is its leader's."""

    code: int
    seconds: float
    stopped: Optional[str]  # Why it was told to stop, if it was.


class Hooks(NamedTuple):
    """These are the callbacks and options of a `ProcessGroup`."""

    gone: Callable[[Exit], None]
    lingering: Callable[[], None] = lambda: None
    before_kill: Callable[[Set[int]], None] = lambda pids: None
    is_wrapped: bool = False  # The leader is a container runtime.
    ends_with_leader: bool = False  # What a successful leader leaves behind is stopped too, as Slurm does.


class ProcessGroup:
    """This monitors the processes of one task, and stops them on request or at a time limit."""

    def __init__(self, loop: Loop, pid: int, marker_variables: Dict[str, str], grace: float, hooks: Hooks) -> None:
        """Monitor the group that `pid` leads.

        The marker variables find members that have left the group, as torchrun's do.
        """
        self._loop = loop
        self._pid = pid
        self._marker_variables = marker_variables
        self._grace = grace
        self._hooks = hooks
        self._began = time.monotonic()
        self._code: Optional[int] = None
        self._stopped: Optional[str] = None
        self._shutdown: Optional[shutdown.Shutdown] = None
        self._is_gone = False
        loop.on_exit(pid, self._leader_exited)

    @property
    def leader(self) -> int:
        return self._pid

    @property
    def is_being_stopped(self) -> bool:
        return self._stopped is not None

    def limit(self, seconds: Optional[float]) -> None:
        """Stop the group after that many seconds from now, or with None take any such limit away."""
        if seconds:
            self._loop.after(seconds, self._time_is_up)
        else:
            self._loop.cancel(self._time_is_up)

    def stop(self, why: str, number: int = signal.SIGTERM, terminated: Collection[int] = ()) -> None:
        """Signal its programs now, and KILL all after the grace period. `terminated` have had TERM already."""
        if self._stopped is None:
            self._stopped = why
        if not self._is_gone:
            self._shut_down(number, terminated)

    def signal_leader(self, number: int) -> None:
        if self._code is None:
            processes.send([self._pid], number)

    def _time_is_up(self) -> None:
        self.stop("timeout")

    def _shut_down(self, number: int = signal.SIGTERM, terminated: Collection[int] = ()) -> None:
        if self._shutdown is None:
            target = shutdown.Target(self.members, self._own_members, self._hooks.before_kill)
            self._shutdown = shutdown.Shutdown(target, number, self._grace, terminated)
            self._loop.after(shutdown.POLL_SECONDS, self._check)

    def members(self) -> Set[int]:
        return processes.marked(self._marker_variables, group=self._pid)

    def _own_members(self, members: Set[int]) -> Set[int]:
        """Leave out a container runtime, which would pass a signal on a second time, or end the container at once."""
        if not self._hooks.is_wrapped:
            return members
        return processes.with_descendants(processes.with_markers(self._marker_variables, members), members)

    def _leader_exited(self, code: int) -> None:
        self._code = code
        # What a failed command leaves behind is stopped. After a success it may be the work itself.
        if code and (self._group_exists() or (self._loop.may_have_orphans() and self.members())):
            self._shut_down()
        elif self._hooks.ends_with_leader:
            self._loop.cancel(self._time_is_up)
            self._loop.after(_FLUSH_SECONDS, self._shut_down)
        elif not self._shutdown:
            self._loop.after(_LINGER_NOTICE_SECONDS, self._hooks.lingering)
        self._check()

    def _check(self) -> None:
        """Call the `gone` hook if every process has ended, and otherwise poll again."""
        is_empty = self._shutdown.advance() if self._shutdown else not self._group_exists()
        if not is_empty or self._code is None:
            self._loop.after(shutdown.POLL_SECONDS if self._shutdown else _POLL_SECONDS, self._check)
            return
        for timer in (self._time_is_up, self._check, self._shut_down, self._hooks.lingering):
            self._loop.cancel(timer)
        self._is_gone = True
        self._hooks.gone(Exit(self._code, time.monotonic() - self._began, self._stopped))

    def _group_exists(self) -> bool:
        try:
            os.killpg(self._pid, 0)
        except (ProcessLookupError, PermissionError):
            return False
        return True
