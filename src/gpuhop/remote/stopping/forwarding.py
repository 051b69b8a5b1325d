"""This module finds out whether a program that handles the signal passes it on to its children, or only waits for them.

The children are paused meanwhile. A signal that is sent to a paused process stays pending, where it can be seen, and
where a second one merges with it.
"""

import signal
import time
from typing import List

from ..system import processes
from . import procfs
from .roles import Tree, is_shell, waits_for_an_exit, waits_for_work

_FORWARD_SECONDS = 1.5
_LIGHTNING_SECONDS = 5.0
_STILL_WAITING_SECONDS = 0.3
_IDLE_SHARE_OF_A_CORE = 0.05
_SHARE_OF_THE_GRACE = {"idle": 0.5, "busy": 0.9}


class Parent:
    """A parent is a program with children that might save. It is made just before the program is signalled."""

    def __init__(self, tree: Tree, pid: int, number: int, grace: float) -> None:
        self.pid = pid
        self.is_launcher = False  # Whether it has turned out only to wait for several children that save.
        self._tree = tree
        self._number = number
        self._grace = grace
        self._began = self._woke_at = time.monotonic()
        self._cpu_seconds = processes.cpu_seconds(pid).own
        self._wake_ups = ""
        self._was_waiting = _is_a_wait(tree.blocked_in[pid])
        self._is_shell = is_shell(pid)
        candidates = [child for child in tree.children(pid) if not tree.is_worker(child) and not tree.is_filter(child)]
        self.children = [child for child in candidates if not tree.expects_another_signal(child)]
        self._savers = [child for child in self.children if tree.leads_to_a_handler(child)]
        self._tasks = [
            child for child in tree.children(pid) if tree.is_worker(child) and tree.leads_to_a_handler(child)
        ]
        self._ranks = [child for child in self._savers if any(map(tree.is_rank, tree.with_descendants(child)))]
        self._takes_turns = any(map(tree.is_lightning_rank, self._ranks))
        self._is_own_turn = True
        self._until = self._began + min(_LIGHTNING_SECONDS if self._takes_turns else _FORWARD_SECONDS, grace / 2)
        self.paused = {
            child: [each for each in tree.with_descendants(child) if not tree.is_worker(each)] for child in self._savers
        }
        self._signal_paused(signal.SIGSTOP)

    def due_children(self) -> List[int]:
        """Return the children that are to be signalled now. The caller resumes those among them that are paused."""
        now = time.monotonic()
        if not processes.look_up(self.pid):
            # After a shell, each child is a program. Any other program's helpers are now merely left over.
            due = self._savers if self._is_shell else self._ranks + self._forwarded()
            self._give_up_on([child for child in self.children if child not in due])
            self._tasks = []
        elif self.paused:
            due = self._due_while_paused(now)
        else:
            due = self._due_later(now)
        due = [child for child in self.children + self._tasks if child in due]
        self.children = [child for child in self.children if child not in due]
        self._tasks = [child for child in self._tasks if child not in due]
        return due

    @property
    def is_done(self) -> bool:
        """Tell whether no child is left that might become due."""
        return not self.children and not self._tasks

    def _due_while_paused(self, now: float) -> List[int]:
        """Return the children that are due while some are still paused, and resume the others when time is up."""
        if self._takes_turns:
            return self._take_turns(now)
        if self._only_waits(now):
            self.is_launcher = len(self._savers) > 1 and not self._is_shell and not self._tree.is_rank(self.pid)
            return self.children if waits_for_an_exit(procfs.blocked_in(self.pid)) else self._savers
        due = self._forwarded()
        if now >= self._until:
            due += self._savers if self._is_shell else self._ranks
            self._resume([child for child in self.paused if child not in due])
        return due

    def _take_turns(self, now: float) -> List[int]:
        """Let Lightning's rank 0 and the other ranks run in turns, until it forwards the signal or time is up.

        Rank 0 runs its handler only between operations, and cannot finish a collective one without the others. They
        never run at the same time, so that what it forwards is still seen.
        """
        if not self._is_own_turn:
            self._signal_paused(signal.SIGSTOP)
        else:
            processes.send([self.pid], signal.SIGSTOP)
            if not self._forwarded() and now < self._until:
                self._signal_paused(signal.SIGCONT)
                self._is_own_turn = False
                return []
            self._takes_turns = False
            self._until = min(self._until, now + _FORWARD_SECONDS)
        processes.send([self.pid], signal.SIGCONT)
        self._is_own_turn = True
        return []

    def _due_later(self, now: float) -> List[int]:
        """Return the children that are due once none is paused any more.

        A program that is still there late in the grace may be waiting for its children, which must not be killed.
        """
        if waits_for_an_exit(procfs.blocked_in(self.pid)) and self._only_waits(now):
            return self.children
        elapsed = now - self._began
        is_idle = processes.cpu_seconds(self.pid).own - self._cpu_seconds < _IDLE_SHARE_OF_A_CORE * elapsed
        if elapsed < self._grace * _SHARE_OF_THE_GRACE["idle" if is_idle else "busy"]:
            return []
        return self._savers + [child for child in self._tasks if not waits_for_work(procfs.blocked_in(child))]

    def _only_waits(self, now: float) -> bool:
        """Tell whether the program has gone back to waiting for the same children as before the signal."""
        wake_ups = procfs.wake_ups(self.pid)
        if wake_ups != self._wake_ups:
            self._wake_ups, self._woke_at = wake_ups, now
        is_asleep = now - self._woke_at >= _STILL_WAITING_SECONDS
        if not (self._was_waiting and is_asleep and _is_a_wait(procfs.blocked_in(self.pid))):
            return False
        children = {each.pid for each in processes.all_processes().values() if each.parent == self.pid}
        return children.issubset(self._tree.children(self.pid))

    def _forwarded(self) -> List[int]:
        """Return the paused children at or below which the signal is pending."""
        return [
            child for child, pids in self.paused.items() if any(procfs.is_pending(pid, self._number) for pid in pids)
        ]

    def _give_up_on(self, children: List[int]) -> None:
        """Resume these children, and never count them as due."""
        self._resume([child for child in children if child in self.paused])
        self.children = [child for child in self.children if child not in children]

    def _resume(self, children: List[int]) -> None:
        for child in children:
            processes.send(self.paused.pop(child), signal.SIGCONT)

    def _signal_paused(self, number: int) -> None:
        for pids in self.paused.values():
            processes.send(pids, number)


def _is_a_wait(kernel_function: str) -> bool:
    """Tell whether a process that sleeps there may be waiting for children.

    `multiprocessing`, and `communicate` in `subprocess`, wait for children in `poll`.
    """
    return waits_for_an_exit(kernel_function) or "poll" in kernel_function
