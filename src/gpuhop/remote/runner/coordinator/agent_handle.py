"""An `AgentHandle` is the coordinator's end of one agent, which runs in the same process where it can."""

import os
import signal
import sys
import time
from typing import Callable, Dict, List, Optional

from ...containers import runtime_commands
from ...jobdir import paths
from ...jobdir.pod_spec import FIND_PYTHON, NO_PYTHON_EXIT
from ...system import formatting, processes
from ...system.link import Link
from ...system.loop import Loop
from ...system.spawn import Launch, Spawner
from .. import messages
from ..agent.agent import Agent
from ..messages import HEARTBEAT_SECONDS, AgentConfig
from .placement import Placement

_EXIT_TIMEOUT_SECONDS = 20.0
_LONGEST_SILENCE_SECONDS = 120.0  # An agent may wait a minute for nvidia-smi.
_OVERDUE_SILENCE_SECONDS = 10.0


class AgentHandle:
    """This starts one agent, carries its messages, and gives it up if its heartbeat stops."""

    def __init__(
        self, loop: Loop, placement: Placement, config: AgentConfig, receive: Callable[["AgentHandle", object], None]
    ) -> None:
        self.number = config.node
        self.name = placement.nodes[self.number] if placement.nodes else ""
        self.capacity = 0
        self.slot_is_core = False
        self.port = 0
        self.is_ready = False
        self.is_closed = False
        self._loop = loop
        self._placement = placement
        self._config = config._replace(node_name=self.name)
        self._receive = receive
        self._pid: Optional[int] = None
        self._has_sent_a_message = False
        self._was_told_to_close = False
        self._silent_seconds = 0.0
        self._deadlines: Dict[Optional[int], float] = {}  # By when each slot's task, or with None all, must be gone.
        self._deliver: Callable[[object], None] = lambda message: None

    def start(self, wraps_each_task: bool = False) -> None:
        """Start the agent in the container, on another node, or else in this process."""
        container = self._placement.container
        runner = [f"{self._config.folder}/{paths.RUNNER}", "agent"]
        prefix = self._placement.launch_prefix(self.number)
        if container and not wraps_each_task:
            self._start_process([*container.command(prefix), "sh", "-c", FIND_PYTHON, "gpuhop", *runner])
            return
        if container:
            is_plugin = container.runtime in runtime_commands.SRUN_PLUGINS
            self._config = self._config._replace(task_container=container, launch_prefix=prefix if is_plugin else [])
        if prefix:
            self._start_process([*prefix, sys.executable, "-I", "-S", *runner])
        else:
            self._deliver = Agent(self._loop, self._on_message, self._config).receive

    def send(self, message: object) -> None:
        if isinstance(message, messages.Close):
            self._was_told_to_close = True
        if self._pid:
            self._set_deadline(message)
        if not self.is_closed:
            self._deliver(message)

    def _set_deadline(self, message: object) -> None:
        """Record by when a task must be gone. Past that time, a silent agent is given up sooner."""
        settings = self._config.settings
        if isinstance(message, messages.RunTask) and settings.task_time:
            self._deadlines[message.slot] = time.monotonic() + settings.task_time + settings.grace
        elif isinstance(message, messages.RunTask):  # A stop may have crossed the end of the slot's last task.
            self._deadlines.pop(message.slot, None)
        elif isinstance(message, (messages.StopTask, messages.Close)):
            slot = message.slot if isinstance(message, messages.StopTask) else None
            self._deadlines[slot] = time.monotonic() + settings.grace
            self._loop.after(HEARTBEAT_SECONDS, self._check_heartbeat)

    def _check_heartbeat(self) -> None:
        # Silence is counted in checks, so that time in which the whole job was suspended does not count.
        self._silent_seconds += HEARTBEAT_SECONDS
        is_overdue = any(deadline < time.monotonic() for deadline in self._deadlines.values())
        if self._silent_seconds <= (_OVERDUE_SILENCE_SECONDS if is_overdue else _LONGEST_SILENCE_SECONDS):
            self._loop.after(HEARTBEAT_SECONDS, self._check_heartbeat)
        elif self._pid:
            self._give_up(self._pid)

    def _give_up(self, pid: int) -> None:
        """Report a silent agent as closed, and end its process."""
        reason = f"its agent has not answered for {formatting.duration(self._silent_seconds)}"
        self._receive(self, messages.Closed(reason=reason))
        # On TERM, srun has Slurm kill the step. It is not waited for, since that needs the node's answer.
        processes.signal_all([pid], signal.SIGTERM)
        self._await_exit()

    def _start_process(self, argv: List[str]) -> None:
        env = self._placement.launch_environment()
        their_input, our_output = os.pipe()
        our_input, their_output = os.pipe()
        try:
            self._pid = Spawner().start(Launch(argv, env, "/", 2, input_fd=their_input, output_fd=their_output))
        finally:
            os.close(their_input)
            os.close(their_output)
        self._link = Link(self._loop, our_input, our_output, self._on_message, self._await_exit)
        self._loop.on_exit(self._pid, self._exited)
        self._deliver = self._link.send
        self._link.send(self._config)

    def _on_message(self, message: object) -> None:
        if self.is_closed:  # It has been given up, and its tasks may have run elsewhere.
            return
        if self._pid and not self._has_sent_a_message:  # Until then, its image may still be downloading.
            self._loop.after(HEARTBEAT_SECONDS, self._check_heartbeat)
        self._has_sent_a_message, self._silent_seconds = True, 0.0
        if isinstance(message, messages.TaskEnded):
            self._deadlines.pop(message.slot, None)
        if isinstance(message, messages.Closed) and self._pid:
            self._loop.cancel(self._check_heartbeat)
            self._link.send(messages.Exit())
            self._await_exit()
        elif not isinstance(message, messages.Alive):
            self._receive(self, message)

    def _await_exit(self) -> None:
        """Kill the agent's process unless it exits in time."""
        if self._pid:
            self._loop.after(_EXIT_TIMEOUT_SECONDS, self._kill)

    def _kill(self) -> None:
        if self._pid:
            processes.signal_all([-self._pid], signal.SIGKILL)

    def _exited(self, code: int) -> None:
        """Report the agent as closed. If the image has no Python, start it again outside the container instead."""
        self._link.close()
        self._pid = None
        self._loop.cancel(self._kill)
        self._loop.cancel(self._check_heartbeat)
        if self.is_closed:
            return
        if code == NO_PYTHON_EXIT and not (
            self._has_sent_a_message or self._was_told_to_close or self._config.task_container
        ):
            self.start(wraps_each_task=True)
        else:
            self._receive(self, messages.Closed(code))
