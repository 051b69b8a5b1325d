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

    def __init__(self, loop: Loop, daemon: Daemon, label: str, note: Callable[[str], None]) -> None:
        self._loop = loop
        self._daemon = daemon
        self._label = label
        self._note = note
        self._verdict: Optional[str] = None
        self._outsider: Optional[int] = None
        self._backoff = Backoff(_FIRST_CHECK_SECONDS, _LONGEST_PAUSE_SECONDS)
        loop.after(self._backoff.next_pause(), self._check)

    def finish(self) -> None:
        """Stop polling, and report whether MPS was used if nothing has been reported yet."""
        self._loop.cancel(self._check)
        if self._verdict is None:
            # Short tasks can slip between two checks, but only a client makes a server start.
            self._say("tasks used MPS" if self._daemon.servers() else "no task was seen using MPS")

    def _check(self) -> None:
        servers = self._daemon.servers()
        if servers is None:
            self._say("the MPS daemon does not answer, so new tasks run without MPS")
            return
        if self._verdict is None:
            if self._daemon.clients(servers):
                self._say("tasks are using MPS")
            else:
                with contextlib.suppress(NoAnswer):
                    self._look_for_outsider()
        self._loop.after(self._backoff.next_pause(), self._check)

    def _look_for_outsider(self) -> None:
        """Report a task that computes without MPS.

        It must be seen twice in a row: the first time, it may be a client that is just connecting.
        """
        ours = processes.marked(self._daemon.variables)
        outsider = next((work.pid for work in nvidia.computations() if work.pid in ours), None)
        if outsider and outsider == self._outsider:
            self._say(f"a task (pid {outsider}) computes without MPS. Does it change CUDA_MPS_PIPE_DIRECTORY?")
        self._outsider = outsider

    def _say(self, verdict: str) -> None:
        self._verdict = verdict
        self._note(f"{self._label}: {verdict}")
