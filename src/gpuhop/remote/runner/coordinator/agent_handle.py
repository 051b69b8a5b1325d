"""An `AgentHandle` is the coordinator's end of one agent, which runs in the same process where it can."""

import sys
import time
from typing import Callable, Dict, List, Optional, Union

from ...containers import runtime_commands
from ...containers.runtime_commands import Container
from ...jobdir import paths
from ...jobdir.pod_spec import FIND_PYTHON, NO_PYTHON_EXIT
from ...system import formatting
from ...system.loop import Loop
from .. import messages
from ..agent.agent import Agent
from ..messages import HEARTBEAT_SECONDS, AgentConfig
from .agent_process import AgentProcess, Callbacks, SharedSteps, StepMember
from .placement import Placement

_LONGEST_SILENCE_SECONDS = 120.0  # An agent may wait a minute for nvidia-smi.
_OVERDUE_SILENCE_SECONDS = 10.0


class AgentHandle:
    """This starts one agent, carries its messages, and gives it up if its heartbeat stops."""

    def __init__(
        self,
        loop: Loop,
        placement: Placement,
        config: AgentConfig,
        receive: Callable[["AgentHandle", object], None],
        steps: SharedSteps,
    ) -> None:
        self.number = config.node
        self.name = placement.nodes[self.number] if placement.nodes else ""
        self.capacity = 0
        self.has_released_devices = False
        self.slot_is_core = False
        self.port = 0
        self.is_ready = False
        self.is_closed = False
        self._loop = loop
        self._placement = placement
        self._config = config._replace(node_name=self.name)
        self._receive = receive
        self._steps = steps
        self.keeps_workers = False
        self._process: Union[AgentProcess, StepMember, None] = None
        self._has_sent_a_message = False
        self._was_told_to_close = False
        self._silent_seconds = 0.0
        self._deadlines: Dict[Optional[int], float] = {}  # By when each slot's task, or with None all, must be gone.
        self._deliver: Callable[[object], None] = lambda message: None

    def start(self, wraps_each_task: bool = False) -> None:
        """Start the agent in the container, on another node, or else in this process."""
        container = self._placement.container
        runner = [f"{self._config.folder}/{paths.RUNNER}", "agent"]
        if container and not wraps_each_task:
            self._start_process(["sh", "-c", FIND_PYTHON, "gpuhop", *runner], container)
            return
        if container:
            is_plugin = container.runtime in runtime_commands.SRUN_PLUGINS
            prefix = self._placement.launch_prefix(self.number) if is_plugin else []
            self._config = self._config._replace(task_container=container, launch_prefix=prefix)
        if self._placement.nodes:
            self._start_process([sys.executable, "-I", "-S", *runner], None)
        else:
            self._deliver = Agent(self._loop, self._on_message, self._config).receive

    def send(self, message: object) -> None:
        if isinstance(message, messages.Close):
            self._was_told_to_close = True
            if isinstance(self._process, StepMember) and not self._process.step.has_started:
                self._loop.after(0, lambda: self._exited(0))
        if self._process:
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
        elif self._process:
            self._give_up(self._process)

    def _give_up(self, process: Union[AgentProcess, StepMember]) -> None:
        """Report a silent agent as closed, and end its process."""
        reason = f"its agent has not answered for {formatting.duration(self._silent_seconds)}"
        self._receive(self, messages.Closed(reason=reason))
        process.terminate()

    def _start_process(self, command: List[str], container: Optional[Container]) -> None:
        argv = self._placement.on_node(self.number, command, container)
        env, callbacks = (
            self._placement.launch_environment(self._config.settings.env),
            Callbacks(self._on_message, self._exited),
        )
        if self._placement.step_prefix:
            step = self._steps.in_container if container else self._steps.on_host
            self._process = step.join(self.name, argv, env, callbacks)
        else:
            self._process = AgentProcess(self._loop, argv, env, callbacks)
        self._deliver = self._process.send
        self._deliver(self._config)

    def _on_message(self, message: object) -> None:
        if self.is_closed:  # It has been given up, and its tasks may have run elsewhere.
            return
        if self._process and not self._has_sent_a_message:  # Until then, its image may still be downloading.
            self._loop.after(HEARTBEAT_SECONDS, self._check_heartbeat)
        self._has_sent_a_message, self._silent_seconds = True, 0.0
        if isinstance(message, messages.TaskEnded):
            self._deadlines.pop(message.slot, None)
        if isinstance(message, messages.Closed) and self._process:
            self._loop.cancel(self._check_heartbeat)
            self._process.send(messages.Exit())
            self._process.await_exit()
        elif not isinstance(message, messages.Alive):
            self._receive(self, message)

    def _exited(self, code: int) -> None:
        """Report the agent as closed. If the image has no Python, start it again outside the container instead."""
        self._process = None
        self._loop.cancel(self._check_heartbeat)
        if self.is_closed:
            return
        if code == NO_PYTHON_EXIT and not (
            self._has_sent_a_message or self._was_told_to_close or self._config.task_container
        ):
            self.start(wraps_each_task=True)
        else:
            self._receive(self, messages.Closed(code))
