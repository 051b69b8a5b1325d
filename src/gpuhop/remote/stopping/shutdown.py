"""Each program of a task gets the stop signal once. What is left then gets TERM, and KILL when the grace is over.

A wrapper is paused while the programs below it save. So it can neither pass the signal on a second time, nor kill one
rank because another has ended, nor go on to its next command.
"""

import signal
import time
from typing import Callable, Collection, Dict, List, NamedTuple, Optional, Set, Tuple

from ..system import processes, sockets
from . import procfs
from .forwarding import Parent
from .roles import Tree, is_in_background, waits_for_an_exit, waits_to_write

POLL_SECONDS = 0.02

_SEARCH_SECONDS = 0.05  # Between two searches of all processes.
_DRAIN_SECONDS = 1.0  # For `tee` to write what it has read.
_REPLY_SECONDS = 0.01
_UNKILLABLE_SECONDS = 30.0


class Target(NamedTuple):
    """A target is the processes to stop, given as callbacks."""

    find: Callable[[], Set[int]]
    # Returns those that are the task's own, without a container runtime that stands above them.
    narrow: Callable[[Set[int]], Set[int]] = lambda pids: pids
    # Called with processes that are about to die without running a handler.
    before_kill: Callable[[Set[int]], None] = lambda pids: None


class Shutdown:
    """A shutdown stops one target's processes, in steps that the caller drives."""

    def __init__(self, target: Target, number: int, grace: float, terminated: Collection[int] = ()) -> None:
        """Send the signal `number`. Then call `advance` every POLL_SECONDS. `terminated` have had TERM already."""
        self._target = target
        self._number = number
        self._grace = grace
        self._kill_at = time.monotonic() + grace
        self._search_at = 0.0
        self._drained_at: Optional[float] = None
        self._sent: Set[Tuple[int, int]] = {(pid, signal.SIGTERM) for pid in terminated}
        self._programs: Set[int] = set()  # They have had the signal, and are given time.
        self._wrappers: Dict[int, List[int]] = {}  # Each is paused, until those children have ended.
        self._parents: List[Parent] = []
        everything = target.find()
        self._tree = Tree(target.narrow(everything) or everything, number)
        self._hold_leader(self._signal_among(self._tree.roots))

    @property
    def is_stuck(self) -> bool:
        """Tell whether processes have long outlived KILL."""
        return time.monotonic() > self._kill_at + _UNKILLABLE_SECONDS

    def advance(self) -> bool:
        """Take the next step, and return whether every process is gone."""
        now = time.monotonic()
        if now < self._kill_at:
            self._signal_due_children()
            self._release_wrappers()
            self._programs = set(filter(self._is_alive, self._programs))
            if self._programs or self._wrappers or self._parents:
                return False
        if now < self._search_at:
            return False
        self._search_at = now + _SEARCH_SECONDS
        left = self._target.find()
        if left and now >= self._kill_at:
            self._target.before_kill(left)
            processes.send(sorted(left), signal.SIGKILL)
        elif left:
            self._terminate_leftovers(left, now)
        return not left

    def _signal_among(self, siblings: List[int]) -> List[int]:
        """Stop those that lead to a handler, and spare the rest as helpers. Return those that were chosen."""
        tree = self._tree
        chosen = tree.first_to_stop(siblings)
        for pid in filter(self._is_alive, chosen):
            if tree.is_wrapper(pid):
                processes.send([pid], signal.SIGSTOP)
                self._wrappers[pid] = self._signal_among(tree.children(pid))
            elif tree.leads_to_a_handler(pid):
                self._signal_program(pid)
            else:
                below = tree.with_descendants(pid)[1:]
                self._send([pid] + [each for each in below if not tree.is_filter(each)], self._number)
        return chosen

    def _hold_leader(self, chosen: List[int]) -> None:
        """Pause the task's first process until the chosen ones have ended, unless it is among them.

        It is no helper of a daemon that it has started, and must not go on meanwhile.
        """
        tree = self._tree
        leader = min(tree.roots, key=lambda pid: (tree.processes[pid].born.zfill(20), pid), default=None)
        if leader and leader not in chosen and not tree.is_filter(leader) and not tree.is_worker(leader):
            processes.send([leader], signal.SIGSTOP)
            self._wrappers[leader] = chosen

    def _signal_program(self, pid: int) -> None:
        """Signal a program that might save, and find out whether it passes the signal on."""
        if (pid, self._number) not in self._sent:
            self._parents.append(Parent(self._tree, pid, self._number, self._grace))
        self._send([pid], self._number)
        self._programs.add(pid)

    def _signal_due_children(self) -> None:
        """Signal and resume the children that have become due."""
        for parent in list(self._parents):
            due = parent.due_children()
            if due and parent.is_launcher:
                processes.send([parent.pid], signal.SIGSTOP)
                self._wrappers[parent.pid] = [child for child in due if self._tree.leads_to_a_handler(child)]
            for child in due:
                self._signal_among([child])
                if self._is_alive(child) and self._tree.leads_to_a_handler(child):  # Its grace begins only now.
                    self._kill_at = time.monotonic() + self._grace
                if child in parent.paused:
                    paused = parent.paused.pop(child)
                    held = {pid for each in self._parents for pids in each.paused.values() for pid in pids}
                    processes.send(set(paused) - held - self._wrappers.keys(), signal.SIGCONT)
            if parent.is_done:
                self._parents.remove(parent)

    def _release_wrappers(self) -> None:
        """Release each paused wrapper whose children have finished saving."""
        for pid, children in list(self._wrappers.items()):
            if not self._is_alive(pid):
                del self._wrappers[pid]
            elif not any(map(self._is_saving, children)):
                del self._wrappers[pid]
                self._release(pid)
            elif not any(map(procfs.has_failed, children)):
                self._resume_briefly(pid)

    def _resume_briefly(self, wrapper: int) -> None:
        """Let a paused wrapper run for a moment, if a program below it is waiting for it.

        torchrun holds the store through which its ranks make a process group, and mpirun copies their output.
        """
        writers = []
        if not waits_for_an_exit(self._tree.blocked_in[wrapper]):
            writers = [pid for pid in self._tree.with_descendants(wrapper) if waits_to_write(procfs.blocked_in(pid))]
        if writers or sockets.has_unread_input(wrapper):
            processes.send(writers, signal.SIGSTOP)  # Lest one ends meanwhile, and the wrapper goes on.
            processes.send([wrapper], signal.SIGCONT)
            time.sleep(_REPLY_SECONDS)
            processes.send([wrapper], signal.SIGSTOP)
            processes.send(writers, signal.SIGCONT)

    def _release(self, wrapper: int) -> None:
        """Resume a wrapper, with the signal that makes it run its trap or end."""
        tree = self._tree
        if wrapper in self._programs:
            processes.send([wrapper], signal.SIGCONT)
        elif tree.has_a_trap(wrapper):
            # The trap runs only when the whole of the foreground command has ended.
            in_foreground = [pid for pid in tree.children(wrapper) if self._is_alive(pid) and not is_in_background(pid)]
            self._send([pid for pid in in_foreground if not tree.is_filter(pid)], signal.SIGTERM)
            self._send([wrapper], self._number)
            self._programs.add(wrapper)
        else:
            self._send([wrapper], signal.SIGTERM)

    def _is_saving(self, pid: int) -> bool:
        """Tell whether the process, or one that was below it, is still to be waited for."""
        if self._is_alive(pid) and not procfs.ignores(pid, self._number):
            return True
        undecided = {child for parent in self._parents for child in parent.paused}
        awaited = undecided.union(self._programs, self._wrappers).intersection(self._tree.with_descendants(pid))
        return any(map(self._is_alive, awaited))

    def _terminate_leftovers(self, left: Set[int], now: float) -> None:
        """Send TERM to the processes that are left. What a process starts in answer to TERM is left to it."""
        if self._drained_at is None:
            self._drained_at = now + _DRAIN_SECONDS
        answering = {pid for pid in left if (pid, signal.SIGTERM) in self._sent}
        if now < self._drained_at:
            left = {pid for pid in self._target.narrow(left) if not procfs.reads_a_pipe(pid)}
        spared = processes.with_descendants(answering, left) - self._tree.processes.keys()
        self._send(sorted(left - spared), signal.SIGTERM)

    def _send(self, pids: List[int], number: int) -> None:
        """Send a signal to those processes that have not had it yet, and resume them all."""
        fresh = [pid for pid in pids if (pid, number) not in self._sent]
        self._sent.update((pid, number) for pid in fresh)
        dying = {pid for pid in fresh if not procfs.handles(pid, number) and not procfs.ignores(pid, number)}
        if dying:
            self._target.before_kill(dying)
        processes.send(fresh, number)
        processes.send(pids, signal.SIGCONT)  # A paused process would not see the signal.

    def _is_alive(self, pid: int) -> bool:
        """Tell whether the process still runs, and its id has not been reused."""
        process = processes.look_up(pid)
        return process is not None and process.born == self._tree.processes[pid].born


def end_all(target: Target, grace: float) -> List[int]:
    """Stop the processes with TERM and wait for them. Return those that would not die."""
    shutdown = Shutdown(target, signal.SIGTERM, grace)
    while not shutdown.advance():
        if shutdown.is_stuck:
            return sorted(target.find())
        time.sleep(POLL_SECONDS)
    return []
