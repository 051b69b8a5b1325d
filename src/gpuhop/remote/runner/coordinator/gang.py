"""This module runs one task on several nodes, or as `srun` ranks."""

import os
import re
import signal
import time
from typing import TYPE_CHECKING, Callable, Dict, List, Optional, Set, Tuple

from ...containers.runtime_commands import can_share_namespace
from ...jobdir import paths, placeholders
from ...jobdir.spec import Job, Settings
from ...jobdir.starts import Start
from ...jobdir.tasks import fill
from ...system import processes
from ...system.causes import Cause
from ...system.files import read_bytes
from ...system.loop import Loop
from ...system.rendezvous import rendezvous
from ...system.spawn import Launch, Spawner
from .. import messages, ranks
from ..messages import SlotInfo
from ..orphans import owner_name
from .agent_handle import AgentHandle
from .placement import Placement
from .recorder import Recorder

if TYPE_CHECKING:
    from ..watch import Watches

_SRUN = -1  # Among the members that run, which are otherwise nodes.
_SRUN_TIMEOUT_SECONDS = 15.0


class Gang:
    """A gang takes the place of a `Dispatcher` for such a task. Its members fail together, and each has a log."""

    def __init__(
        self,
        loop: Loop,
        start: Start,
        job: Job,
        placement: Placement,
        settings: Settings,
        recorder: Recorder,
        fail: Callable[[str, Cause], None],
    ) -> None:
        """`fail` ends the start, with a reason."""
        self._loop = loop
        self._start = start
        self._job = job
        self._placement = placement
        self._settings = settings
        self._as_ranks = bool(settings.ranks_per_gpu)
        self._fail = fail
        self._watches: Optional[Watches] = None
        self._cause: Optional[Cause] = None
        self._recorder = recorder
        self._argv = fill(job.tasks["argv"], placeholders.values(start.folder, job.id, 0, {}))
        self._attempt = recorder.ledger.attempts[0]
        self._agents: Dict[int, AgentHandle] = {}
        self._gpus: Dict[int, List[str]] = {}
        self._awaited: Set[int] = set()
        self._running: Set[int] = set()
        self._began: Optional[float] = None
        self._ending: Optional[Tuple[str, Optional[int]]] = None  # The first that was not a success.
        self._srun: Optional[int] = None
        self._runner_log = f"{start.folder}/{paths.runner_log(start.name)}"
        self._log_size_before_srun = 0  # An earlier step, such as the search for Python in an image, may have failed.
        self._is_closed = False
        self.is_done = False

    def add_slots(self, node: AgentHandle, rows: List[SlotInfo]) -> None:
        self._agents[node.number] = node
        self._gpus[node.number] = list(dict.fromkeys(row.label[4:] for row in rows if row.has_gpu))

    def dispatch(self) -> None:
        """Start the task, once every node has offered its slots."""
        if self._began is not None or len(self._agents) < len(self._placement.nodes):
            return
        self._began = time.monotonic()
        nodes = [self._agents[number] for number in sorted(self._agents)]
        members = sum(node.capacity for node in nodes)
        place = ",".join(node.name for node in nodes)
        if self._gpus[0]:
            place += f" GPU {','.join(self._gpus[0])}"
        self._recorder.record({"event": "devices", "shard": 0, "places": [place]})
        started = {"event": "started", "task": 0, "attempt": self._attempt, "place": place, "members": members}
        self._recorder.record(dict(started, time=round(time.time(), 3)))
        if self._as_ranks and len({node.capacity for node in nodes}) > 1:
            self._recorder.note("the nodes have different numbers of GPUs; give -g, so that each has as many ranks")
            self._finish("failed", None)
            return
        if self._settings.watches_tasks:
            self._watch(members)
        for node in nodes:
            env = {"GPUHOP_TASK": "0", "GPUHOP_ATTEMPT": str(self._attempt)}
            env.update(rendezvous(nodes[0].name, str(nodes[0].port), len(nodes), node.number))
            if self._as_ranks:
                self._awaited.add(node.number)
                node.send(messages.PrepareRanks(self._argv, env, self._attempt, members))
            else:
                self._start_member(node, env)

    def ranks_are_ready(self, node: AgentHandle, variables: Dict[str, str]) -> None:
        """Record that a node has written its ranks' scripts, and start `srun` once all have."""
        self._awaited.discard(node.number)
        if self._awaited or self._is_closed:
            return
        assert self._placement.allocation
        step = self._placement.allocation.rank_prefix(self._placement.nodes, node.capacity)
        container = self._placement.container
        if container and container.runtime == "apptainer" and node.capacity > 1:
            container = container._replace(shares_namespace=can_share_namespace())
        if container:
            step = container.command(step)
        # The others join the first rank's container, and fail if that has ended already.
        together = node.capacity if container and container.shares_namespace else 1
        argv = [*step, *ranks.shim(owner_name(self._job.id, self._start.name), together)]
        self._log_size_before_srun = os.path.getsize(self._runner_log)
        self._srun = Spawner().start(Launch(argv, self._placement.launch_environment(variables), "/", 2))
        self._running.add(_SRUN)
        self._loop.on_exit(self._srun, self._srun_exited)

    def ended(self, node: AgentHandle, message: messages.TaskEnded) -> None:
        self._member_ended(node.number, message.outcome, message.code)

    def lose(self, node: AgentHandle) -> bool:
        """Count a lost node's member as interrupted. Return False, since the other nodes cannot go on without it."""
        if node.number in self._running:
            self._member_ended(node.number, "interrupted", None)
        if self._srun and _SRUN in self._running and all(each.is_closed for each in self._agents.values()):
            processes.send([self._srun], signal.SIGCONT)
        return False

    def close(self, grace: float) -> None:
        """Start nothing more, and pause `srun` while the agents stop the ranks."""
        self._is_closed = True
        if self._srun and _SRUN in self._running:
            self._ending = self._ending or ("interrupted", None)
            # The agents stop the ranks. Until they have, srun must not kill one because another has ended.
            processes.send([self._srun], signal.SIGSTOP)
            self._loop.after(grace + _SRUN_TIMEOUT_SECONDS, self._abort_srun)

    @property
    def has_processes(self) -> bool:
        """Tell whether `srun` still runs."""
        return _SRUN in self._running

    def _watch(self, members: int) -> None:
        """Read the first member's metrics. The task is idle only when all of its members are."""
        from ..watch import Callbacks, TaskWatch, Watches

        def failed(cause: Cause, reason: str) -> None:
            if self._ending is None and not self._is_closed:
                self._ending, self._cause = ("failed", None), cause
                self._fail(reason, cause)

        logs = [paths.task_log(0, self._attempt, member) for member in range(members)]
        callbacks = Callbacks(failed, self._recorder.note)
        self._watches = Watches(self._loop)
        self._watches.add(0, TaskWatch(self._start.folder, self._settings, 0, self._attempt, logs, callbacks))

    def _start_member(self, node: AgentHandle, env: Dict[str, str]) -> None:
        assert self._placement.allocation
        env["GPUHOP_SLOT"] = str(node.number)
        env.update(self._placement.allocation.member_variables(node.number, self._placement.nodes))
        self._running.add(node.number)
        log = paths.task_log(0, self._attempt, node.number)
        node.send(messages.RunTask(0, 0, self._argv, env, log))

    def _abort_srun(self) -> None:
        if self._srun and _SRUN in self._running:
            processes.signal_all([self._srun], signal.SIGTERM)

    def _srun_exited(self, code: int) -> None:
        """End the task with the outcome that srun's exit code and error lines give."""
        output = os.fsdecode(read_bytes(self._runner_log)[self._log_size_before_srun :])
        errors = re.findall(r"^srun: error: (.*)", output, re.M)
        # srun reports the highest code, which is that of the ranks that it killed after the first failed.
        first = re.search(r"Exited with exit code (\d+)", errors[0]) if errors else None
        if code and errors and not self._is_closed:
            self._recorder.note(f"srun says: {errors[0]}")
        if code and "Out Of Memory" in output:  # The manual promises code 253, but srun turns that into 1.
            outcome = "oom"
        elif code:
            outcome = "failed"
        else:
            outcome = "succeeded"
        self._member_ended(_SRUN, outcome, int(first.group(1)) if code and first else code)

    def _member_ended(self, member: int, outcome: str, code: Optional[int]) -> None:
        """Stop the other members if this one did not succeed, and finish the task once none is left."""
        self._running.discard(member)
        if outcome != "succeeded" and self._ending is None:
            self._ending = (outcome, code)
            if self._running and not self._is_closed:
                self._recorder.note(f"the task ended badly on {self._agents[member].name}, so it stops on every node")
                for number in self._running:
                    self._agents[number].send(messages.StopTask(0))
        if self._running:
            return
        if self._watches and not self._is_closed:
            self._watches.finish(0, lambda watch: self._finish(*(self._ending or ("succeeded", 0))))
        else:
            self._finish(*(self._ending or ("succeeded", 0)))

    def _finish(self, outcome: str, code: Optional[int]) -> None:
        self.is_done = True
        seconds = time.monotonic() - (self._began or 0.0)
        self._recorder.task_ended(0, self._attempt, messages.TaskEnded(0, outcome, code, seconds, self._cause))
