"""This module confirms that tasks use MPS, since a program that cannot reach the daemon silently runs without it."""

import contextlib
from typing import Callable, Optional

from ..system import processes
from ..system.backoff import Backoff
from ..system.commands import NoAnswer
from ..system.loop import Loop
from . import nvidia
from .mps import Daemon

_FIRST_CHECK_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30.0


class MpsCheck:
    """This polls one device's daemon, and tells the user whether its tasks use MPS."""

    def __init__(self, loop: Loop, daemon: Daemon, label: str, notify: Callable[[str], None]) -> None:
        self._loop = loop
        self._daemon = daemon
        self._label = label
        self._notify = notify
        self._conclusion: Optional[str] = None
        self._bypassing_pid: Optional[int] = None
        self._backoff = Backoff(_FIRST_CHECK_SECONDS, _LONGEST_PAUSE_SECONDS)
        loop.after(self._backoff.next_pause(), self._check)

    def finish(self) -> None:
        """Stop polling, and report whether MPS was used if nothing has been reported yet."""
        self._loop.cancel(self._check)
        if self._conclusion is None:
            # Short tasks can slip between two checks, but only a client makes a server start.
            self._report("tasks used MPS" if self._daemon.servers() else "no task was seen using MPS")

    def _check(self) -> None:
        servers = self._daemon.servers()
        if servers is None:
            self._report("the MPS daemon does not answer, so new tasks run without MPS")
            return
        if self._conclusion is None:
            if self._daemon.clients(servers):
                self._report("tasks are using MPS")
            else:
                with contextlib.suppress(NoAnswer):
                    self._check_for_bypass()
        self._loop.after(self._backoff.next_pause(), self._check)

    def _check_for_bypass(self) -> None:
        """Report a task that computes without MPS.

        It must be seen twice in a row: the first time, it may be a client that is just connecting.
        """
        ours = processes.marked(self._daemon.variables)
        bypassing_pid = next((work.pid for work in nvidia.computations() if work.pid in ours), None)
        if bypassing_pid and bypassing_pid == self._bypassing_pid:
            self._report(f"a task (pid {bypassing_pid}) computes without MPS. Does it change CUDA_MPS_PIPE_DIRECTORY?")
        self._bypassing_pid = bypassing_pid

    def _report(self, conclusion: str) -> None:
        self._conclusion = conclusion
        self._notify(f"{self._label}: {conclusion}")
