"""The coordinator owns the life of a start: its agents, its deadline, and how it ends."""

import functools
import os
import signal
import time
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Mapping, Optional, Sequence, Union

from ...jobdir import calls, paths, starts, workspace
from ...jobdir.batch_script import has_own_allocation
from ...jobdir.journal import UNFINISHED
from ...jobdir.result import Outcome, Result
from ...jobdir.spec import Job, Submission
from ...schedulers.base import Allocation
from ...schedulers.managed_start import Limit, ManagedStart, time_limit
from ...stopping import shutdown
from ...system import formatting, processes
from ...system.causes import Cause, cause_in_output
from ...system.errors import GpuhopError
from ...system.files import FORMAT
from ...system.loop import Loop
from .. import messages
from ..orphans import START_VARIABLE, end_orphans, owner_name
from . import diagnostics, ending, overwrites, placement
from .agent_handle import AgentHandle
from .agent_process import SharedStep, SharedSteps
from .backlog import reopen
from .dispatcher import Dispatcher
from .gang import Gang
from .recorder import Recorder
from .usage_log import UsageLog

if TYPE_CHECKING:
    from .call_reader import CallReader
    from .monitors import Monitor
    from .packing import AutoPacking

_CANCEL_POLL_SECONDS = 1.0


class Coordinator:
    """A coordinator runs one start of a shard, from its first journal event to its result."""

    def __init__(
        self,
        loop: Loop,
        start: starts.Start,
        job: Job,
        submission: Submission,
        managed: Optional[ManagedStart],
        allocation: Optional[Allocation],
    ) -> None:
        """Install the signal handlers, and recover the ledger.

        `managed` is given when a scheduler or a service has started the runner.
        """
        self._loop = loop
        self._start = start
        self._job = job
        self._submission = submission
        self._settings = submission.settings
        self._managed = managed
        self._allocation = allocation
        self._marker_variables = {START_VARIABLE: owner_name(job.id, start.name)}
        self._agents: List[AgentHandle] = []
        self._inspections = diagnostics.Inspections(start, self._agents)
        self._usage = UsageLog(f"{start.folder}/{paths.usage(start.name)}")
        self._placer: Union[Dispatcher, Gang, None] = None
        self._placement: Optional[placement.Placement] = None
        self._stop: Optional[ending.Stop] = None
        self._failed_node: Optional[int] = None
        self._monitors: List[Monitor] = []
        self._calls: Optional[CallReader] = None
        self._limit = time_limit(self._settings, self._settings.time)
        self._state = ""
        self._reason: Optional[str] = None
        self._is_closing = False
        self._was_signalled = False
        self._must_release_launcher = False
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.on_signal(number, self._terminated)
        loop.on_signal(signal.SIGUSR1, self._time_is_up)
        loop.on_signal(signal.SIGUSR2, self._cancel)  # Through Slurm, since NFS may show the file late.
        loop.on_signal(signal.SIGHUP, lambda: None)
        if has_own_allocation(job):
            from .batch_script import forward_signals

            forward_signals(loop, self._agents)
        self._ledger = starts.recover_ledger(start, job)
        self._recorder = Recorder(loop, start, self._ledger, self._fail)
        self._handlers: Dict[type, Callable[[AgentHandle, Any], None]] = {
            messages.TaskEnded: self._on_task_ended,
            messages.SlotsReady: self._on_slots_ready,
            messages.Granted: self._on_granted,
            messages.Waiting: self._on_waiting,
            messages.ReachedRung: lambda node, message: self._dispatcher.reached_rung(node, message),
            messages.LacksObjective: lambda node, message: self._dispatcher.lacks_objective(node, message),
            messages.Proposed: lambda node, message: self._dispatcher.proposed(node, message),
            messages.Progressed: lambda node, message: self._packing.progressed(node, message),
            messages.UsageRead: lambda node, message: self._packing.usage_read(node, message),
            messages.WorkersGone: lambda node, message: self._packing.workers_gone(node, message),
            messages.RanksReady: self._on_ranks_ready,
            messages.Checked: self._on_checked,
            messages.EnvironmentProbed: self._on_environment_probed,
            messages.Inspected: self._on_inspected,
            messages.UsageSample: self._on_usage_sample,
            messages.ShellEnded: self._on_shell_ended,
            messages.Signalled: lambda node, message: self._signalled(),
            messages.Notice: self._on_notice,
            messages.Failed: self._on_failed,
            messages.Closed: self._on_closed,
        }

    @property
    def _dispatcher(self) -> Dispatcher:
        assert isinstance(self._placer, Dispatcher)
        return self._placer

    @property
    def _packing(self) -> "AutoPacking":
        assert self._dispatcher.packing
        return self._dispatcher.packing

    @property
    def _expects_calls(self) -> bool:
        return bool(self._calls and self._calls.expects_more)

    def run(self, release_launcher: Callable[[], None]) -> Result:
        """Run the start to its end, and return its result.

        `release_launcher` is called once the job runs, or it is known why it does not.
        """
        self._guarded(self._begin)
        while True:
            if self._placer and self._placer.is_done:
                self._take_changes()  # Tasks may just have been added.
            if self._placer and self._stop is None and all(node.is_ready for node in self._agents):
                self._guarded(self._placer.dispatch)
            if self._stop or (self._placer and self._placer.is_done):
                self._close()
            self._recorder.flush()
            if self._is_over():
                break
            if self._must_release_launcher:
                self._must_release_launcher = False
                self._recorder.summarize()
                release_launcher()
            self._loop.turn()
        if self._settings.image:
            shutdown.end_all(shutdown.Target(lambda: processes.marked(self._marker_variables)), self._settings.grace)
        if self._placement:
            self._placement.remove_containers()
        self._usage.close()
        self._look_for_overwrites()
        result = ending.result(
            self._start, self._job, self._settings, self._ledger, self._stop, self._failed_node, self._expects_calls
        )
        try:
            for monitor in self._monitors:
                result = monitor.conclude(result)
        except (GpuhopError, OSError) as error:
            failure = messages.failed(error)
            result = Result("failed", failure.reason, 1, failure.cause)
        if self._managed:
            result = self._managed.conclude(
                result, was_interrupted=result.exit_code is None and self._failed_node is None
            )
        self._recorder.finish(result)
        return result

    def stop(self, state: str, reason: str, cause: Optional[Cause] = None, first_signal: str = "SIGTERM") -> None:
        """End the start early, with this state and reason. Only those of the first call count."""
        if self._stop is None:
            self._stop = ending.Stop(state, reason, cause, first_signal)
            self._loop.after(0, lambda: None)  # So that the loop does not sleep on it.
        if self._agents:
            self._close()

    def _guarded(self, action: Callable[[], None]) -> None:
        """Run an action, and fail the start if it raises."""
        try:
            action()
        except (GpuhopError, OSError) as error:
            self._fail(error)

    def _fail(self, error: Union[GpuhopError, OSError]) -> None:
        failure = messages.failed(error, self._start.folder)
        self.stop("failed", failure.reason, failure.cause)

    def _is_over(self) -> bool:
        has_ranks = isinstance(self._placer, Gang) and self._placer.has_processes
        return self._is_closing and not has_ranks and all(node.is_closed for node in self._agents)

    def _begin(self) -> None:
        start = self._start
        begin = {"event": "begin", "format": FORMAT, "shard": start.shard, "submission": start.submission}
        self._recorder.record(dict(begin, time=time.time()))
        call_settings = calls.settings_of(self._job)
        if call_settings:
            from .call_reader import CallReader

            self._calls = CallReader(self._loop, start, self._submission, call_settings, self._recorder)
        self._backlog, self._task_count = reopen(start, self._job, self._submission, self._recorder)
        if self._calls:
            self._calls.follow(self._on_calls, self._guarded)
        self._recorder.flush()
        self._poll_for_cancel()
        if self._managed:
            self._managed.begin(self._ledger)
            if self._managed.is_over_its_requeues:
                self.stop("preempted", f"{self._managed.service} started it again")
            self._set_state("running", None)
        else:
            end_orphans(start.folder, start.former, self._settings)
        # The scheduler has waited, and each of a large array's elements must not read all of another's.
        has_waited = self._managed and self._job.shards > 1 and not self._job.inherits_at_start
        if (self._submission.after or self._submission.dependencies) and not has_waited:
            from .prerequisites import Prerequisites

            Prerequisites(self._loop, start, self._submission, bool(self._managed)).wait(self._on_prerequisites)
        else:
            self._prepare_and_start()

    def _on_calls(self, added: range, withdrawn: Sequence[int]) -> None:
        """Queue an `Executor`'s new calls, and have the agents open more slots if those can be used."""
        for task in withdrawn:
            self._backlog.remove(task)
        self._backlog.extend(task for task in added if self._ledger.states[task] in UNFINISHED)
        counts = self._ledger.counts()
        before, self._task_count = self._task_count, max(self._task_count, counts.pending + counts.running)
        for node in self._agents:
            has_every_slot = 0 < node.capacity <= before
            if node.has_released_devices or (self._task_count > before and not has_every_slot):
                node.has_released_devices = False
                node.send(messages.MoreTasks(self._task_count))

    def _on_prerequisites(self, outcome: Outcome) -> bool:
        """Act on the state of what the start waits for, and tell whether to go on waiting."""
        if self._stop:
            return False
        if outcome.state == "succeeded":
            self._guarded(self._prepare_and_start)
        elif outcome.state != "queued":
            self.stop(outcome.state, outcome.reason or "", outcome.cause)
        elif outcome.reason != self._reason:
            self._set_state("queued", outcome.reason)
        return True

    def _prepare_and_start(self) -> None:
        """Prepare the workspace, start the monitors, check the data, and go on to start the agents."""
        if self._job.inherits_at_start and self._job.parent:
            from ...jobdir import inherit

            inherit.copy_outputs_once(self._start.folder, self._job.parent)
        workspace.prepare(self._start.folder, self._job)
        if self._settings.stage or self._settings.idle_stop:
            from . import monitors

            context = monitors.MonitorContext(
                self._loop, self._start, self._job, self._settings, self._recorder, self.stop
            )
            for monitor in monitors.choose(context):
                monitor.begin()
                self._monitors.append(monitor)
        if self._settings.stage != "prepare":
            diagnostics.check_data(self._recorder, self._job, self._settings)
        if self._expects_calls:
            self._task_count = max(self._task_count, 1)
        if self._stop or not self._task_count:
            self._close()
        elif self._settings.image:
            from . import host_setup

            markers = self._marker_variables
            host_setup.run(self._loop, self._start, self._settings, markers, self._host_is_set_up, self._fail)
        else:
            self._start_agents({})

    def _host_is_set_up(self, exported: Mapping[str, str]) -> None:
        if self._stop is None:
            os.environ.update(exported)
            self._guarded(lambda: self._start_agents(exported))

    def _start_agents(self, exported: Mapping[str, str]) -> None:
        """Choose between a `Gang` and a `Dispatcher`, and start an agent on each node."""
        where = self._placement = placement.describe(self._start, self._job, self._settings, self._allocation, exported)
        count = len(where.nodes) or 1
        elements = None
        if self._job.script:
            from .batch_script import Elements

            elements = Elements(self._start, self._job, self._settings)
        if self._managed and self._settings.requeue and not where.nodes and not has_own_allocation(self._job):
            self._managed.watch_for_preemption(self._loop, self._signalled)
        if self._job.kind == "run" and (count > 1 or self._settings.ranks_per_gpu):
            fail = functools.partial(self.stop, "failed")
            self._placer = Gang(self._loop, self._start, self._job, where, self._settings, self._recorder, fail)
        else:
            self._placer = Dispatcher(
                self._loop,
                self._start,
                self._job,
                self._settings,
                self._agents,
                self._backlog,
                self._recorder,
                elements,
                self._calls,
            )
        config = messages.AgentConfig(
            folder=self._start.folder,
            start=self._start.name,
            tasks=min(self._task_count, (elements and elements.most_at_once) or self._task_count),
            job=self._job._replace(tasks={}, done=[], matched=None),
            settings=self._settings,
            env=where.variables,
            pool=where.pool,
            scheduler=self._allocation.scheduler if self._allocation else None,
            allocation_id=self._allocation.id if self._allocation else "",
            attach_by_port=bool(self._managed and self._managed.attach_by_port),
            calls=calls.settings_of(self._job),
        )
        steps = SharedSteps(SharedStep(self._loop, count), SharedStep(self._loop, count))
        for number in range(count):
            node = AgentHandle(self._loop, where, config._replace(node=number), self._receive, steps)
            node.start()
            self._agents.append(node)
        self._take_changes()

    def _receive(self, node: AgentHandle, message: object) -> None:
        self._handlers[type(message)](node, message)

    def _with_node_name(self, node: AgentHandle, text: str) -> str:
        return f"{node.name}: {text}" if len(self._agents) > 1 else text

    def _on_task_ended(self, node: AgentHandle, message: messages.TaskEnded) -> None:
        assert self._placer
        if has_own_allocation(self._job):
            message = message._replace(outcome=self._outcome_of_script(message.outcome))
        has_initializer_raised = message.result and message.code == calls.INITIALIZER_EXIT
        failed_before = self._ledger.counts().failed if has_initializer_raised else 0
        self._placer.ended(node, message)
        if has_initializer_raised and self._ledger.counts().failed > failed_before:  # Otherwise it runs again.
            self.stop("failed", "the initializer raised an exception", Cause.INITIALIZER_FAILED)

    def _outcome_of_script(self, outcome: str) -> str:
        """Return how a script that is a job of the scheduler's has ended. One that requeues itself may exit first."""
        assert self._allocation
        if not self._stop and self._allocation.is_ending():
            self._signalled()
            return "interrupted"
        is_out_of_time = self._stop and self._stop.state == "timeout" and not self._settings.requeue
        return "timeout" if is_out_of_time and outcome == "interrupted" and self._job.kind == "sweep" else outcome

    def _on_slots_ready(self, node: AgentHandle, message: messages.SlotsReady) -> None:
        assert self._placer
        node.is_ready, node.port = True, message.port
        self._placer.add_slots(node, message.slots)

    def _on_granted(self, node: AgentHandle, message: messages.Granted) -> None:
        node.capacity, node.slot_is_core, node.keeps_workers = message
        self._set_state("running", None)

    def _on_waiting(self, node: AgentHandle, message: messages.Waiting) -> None:
        node.is_ready = True  # The others need not wait for it.
        self._set_state("queued", self._with_node_name(node, message.reason))

    def _on_ranks_ready(self, node: AgentHandle, message: messages.RanksReady) -> None:
        gang = self._placer
        assert isinstance(gang, Gang)
        self._guarded(lambda: gang.ranks_are_ready(node, message.variables))

    def _on_checked(self, node: AgentHandle, message: messages.Checked) -> None:
        self._guarded(lambda: diagnostics.record_findings(self._recorder, message.findings, self._settings.allow))

    def _on_environment_probed(self, node: AgentHandle, message: messages.EnvironmentProbed) -> None:
        diagnostics.write_environment(self._start, message.document)

    def _on_inspected(self, node: AgentHandle, message: messages.Inspected) -> None:
        self._inspections.answered(node, message.inspection)

    def _on_usage_sample(self, node: AgentHandle, message: messages.UsageSample) -> None:
        self._usage.add(node.name if len(self._agents) > 1 else "", message)
        for monitor in self._monitors:
            monitor.usage(message)

    def _on_shell_ended(self, node: AgentHandle, message: messages.ShellEnded) -> None:
        for each in self._agents:
            each.send(messages.StopTask(0, message.code))

    def _on_notice(self, node: AgentHandle, message: messages.Notice) -> None:
        self._recorder.note(self._with_node_name(node, message.text))

    def _on_failed(self, node: AgentHandle, message: messages.Failed) -> None:
        if not self._stop:
            self._failed_node = node.number
        self.stop("failed", self._with_node_name(node, message.reason), message.cause)

    def _on_closed(self, node: AgentHandle, message: messages.Closed) -> None:
        """Handle an agent's end. If that is unexpected, fail the start unless other nodes can take its tasks."""
        assert self._placer
        node.is_closed = True
        others_can_go_on = self._placer.lose(node) and not all(each.is_closed for each in self._agents)
        where = f"on {node.name}" if node.name else "in the container"
        if message.reason:
            self._recorder.note(f"the processes {where} are given up: {message.reason}")
        if self._is_closing:
            return
        output = starts.log_tail(f"{self._start.folder}/{paths.runner_log(self._start.name)}", lines=3)
        detail = message.reason or output or formatting.exit_code(message.code)
        cause = cause_in_output(detail)
        if not node.is_ready:
            self.stop("failed", f"nothing could be started {where}: {detail}", cause)
        elif others_can_go_on:
            self._recorder.note(f"node {node.name} is lost, and its tasks will run elsewhere")
        else:
            if not cause and node.name:
                cause = Cause.NODE_FAILURE
            self.stop("failed", f"the job's processes {where} were lost: {detail}", cause)

    def _set_state(self, state: str, reason: Optional[str]) -> None:
        """Record the state, unless the job runs already. The time limit counts from when it begins to run."""
        if self._state == "running":
            return
        self._state, self._reason = state, reason
        self._recorder.set_state(state, reason)
        self._must_release_launcher = True
        if state == "running":
            if self._managed:
                self._limit = self._managed.limit()
            if self._limit:
                self._loop.after(self._limit.seconds, self._time_is_up)

    def _close(self) -> None:
        """Tell every agent to stop its tasks and to clean up."""
        if self._is_closing:
            return
        self._is_closing = True
        if self._calls:
            self._calls.close()
        if self._placer:
            self._placer.close(self._settings.grace)
        number = self._stop.signal if self._stop else "SIGTERM"
        for node in self._agents:
            node.send(messages.Close(bool(self._stop), self._was_signalled, number))

    def _time_is_up(self) -> None:
        limit = self._limit or Limit(0.0, "reached its time limit")
        self.stop("timeout", limit.reason, limit.cause, self._settings.save_signal)

    def _terminated(self) -> None:
        """Handle TERM or INT that was sent to the coordinator itself."""
        self._was_signalled = True
        self._signalled()

    def _signalled(self) -> None:
        """Stop the start because a signal from outside has reached the coordinator or an agent."""
        self._poll_for_cancel()
        if self._managed:
            self.stop("preempted", f"{self._managed.service} stopped it", first_signal=self._settings.save_signal)
        else:
            self.stop("cancelled", "its runner was stopped by a signal from outside gpuhop")

    def _cancel(self) -> None:
        self.stop("cancelled", "cancelled by the user", Cause.CANCELLED_BY_USER)

    def _poll_for_cancel(self) -> None:
        """Check for the cancellation file, for changes, and for an inspection request.

        A file reaches us from hosts that a signal cannot.
        """
        if os.path.exists(f"{self._start.folder}/{paths.cancellation(self._submission.number)}"):
            self._cancel()
        else:
            self._take_changes()
            self._inspections.poll()
            self._loop.after(_CANCEL_POLL_SECONDS, self._poll_for_cancel)

    def _take_changes(self) -> None:
        if self._job.kind == "sweep" and self._placer and not self._is_closing:
            self._guarded(self._dispatcher.take_changes)

    def _look_for_overwrites(self) -> None:
        if isinstance(self._placer, Dispatcher) and overwrites.is_wanted(self._job, self._settings):
            workdir = workspace.workdir(self._start.folder, self._job)
            warning = overwrites.warning(workdir, self._job.inputs, self._placer.successes)
            if warning:
                self._recorder.note(warning)
