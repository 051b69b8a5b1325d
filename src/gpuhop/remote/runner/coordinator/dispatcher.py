"""This module puts tasks on slots, and decides what each ending means: done, retry, or a bad device."""

import math
import time
from typing import IO, TYPE_CHECKING, Dict, List, NamedTuple, Optional, Tuple

from ...jobdir import changes, paths, placeholders, wandb_command
from ...jobdir.changes import Change
from ...jobdir.journal import FAILED, PENDING, UNFINISHED
from ...jobdir.spec import Job, Settings
from ...jobdir.starts import Start
from ...jobdir.tasks import Task, TaskList
from ...system.loop import Loop
from .. import messages
from ..messages import SlotInfo
from . import overwrites
from .agent_handle import AgentHandle
from .backlog import Backlog, of_shard, record_change
from .health import Health, HealthDecision
from .recorder import Recorder

if TYPE_CHECKING:
    from .batch_script import Elements
    from .call_reader import CallReader
    from .packing import AutoPacking
    from .search import Searcher

# An idle GPU is kept this long after the queue empties, for a retry, and then goes to other jobs.
_KEEP_IDLE_SECONDS = 2.0


class _Device:
    """This is the dispatcher's view of one device of one node."""

    def __init__(self, node: AgentHandle, number: int, label: str, has_gpu: bool) -> None:
        self.node = node
        self.number = number
        self.label = label
        self.has_gpu = has_gpu
        self.idle_slots: List[int] = []
        self.busy = 0
        self.is_retired = False


class _Attempt(NamedTuple):
    """This is one run of a task that has not ended yet."""

    task: int
    attempt: int
    slots: List[Tuple[_Device, int]]  # Its own, then any that it holds for their cores.


class Dispatcher:
    """A dispatcher runs the backlog's tasks on the slots that the agents offer."""

    def __init__(
        self,
        loop: Loop,
        start: Start,
        job: Job,
        settings: Settings,
        nodes: List[AgentHandle],
        backlog: Backlog,
        recorder: Recorder,
        elements: Optional["Elements"] = None,
        calls: Optional["CallReader"] = None,
    ) -> None:
        """`elements` is given for a batch script, and `calls` for a `map` or an `Executor`."""
        self._calls = calls
        self._elements = elements
        self._most_at_once = (elements and elements.most_at_once) or math.inf
        self._loop = loop
        self._start = start
        self._job = job
        self._settings = settings
        self._agents = nodes
        self._ledger = recorder.ledger
        self._recorder = recorder
        self._tasks = TaskList(job.tasks, self._open, self._ledger.search.proposals)
        for change in changes.read(start.folder, up_to=self._changes_taken):
            self._tasks.add(change)
        self._searcher = self._create_searcher() if settings.objective else None
        self.packing = self._create_packing() if settings.per_gpu_auto else None
        self._env_has_placeholders = any(placeholders.PREFIX in value for value in settings.env.values())
        self._backlog = backlog
        self._health = Health()
        self._devices: Dict[Tuple[int, int], _Device] = {}
        self._running: Dict[Tuple[int, int], _Attempt] = {}
        self._retries_used: Dict[int, int] = {}
        self._is_winding_down = False
        self._is_closed = False
        self.successes: List[overwrites.Success] = []  # The first ones.

    @property
    def is_done(self) -> bool:
        return not (self._expects_tasks or self._running)

    @property
    def _expects_tasks(self) -> bool:
        return bool(self._backlog or (self._calls and self._calls.expects_more))

    @property
    def _changes_taken(self) -> int:
        return self._ledger.changes_taken.get(self._start.shard, 0)

    def take_changes(self) -> None:
        """Carry out what `extend` and `cancel --task` have asked for since the last call, and take in new calls."""
        made = changes.read_new(self._start.folder, self._changes_taken)
        if self._calls and self._job.takes_calls:
            self._calls.read()
        for change in made:
            self._tasks.add(change)
            record_change(self._start, self._job, change, self._recorder)
            self._queue_added_tasks(change)
            for task in change.cancelled:
                self._backlog.remove(task)
            cancelled = set(change.cancelled)
            for (node, slot), attempt in list(self._running.items()):
                if attempt.task in cancelled:
                    self._agents[node].send(messages.StopTask(slot))

    def reached_rung(self, node: AgentHandle, message: messages.ReachedRung) -> None:
        assert self._searcher
        task = self._running[node.number, message.slot].task
        if self._searcher.prunes(task, message.reports, message.value):
            node.send(messages.StopTask(message.slot))

    def lacks_objective(self, node: AgentHandle, message: messages.LacksObjective) -> None:
        assert self._searcher
        self._searcher.warn_of_lacking_objective(self._running[node.number, message.slot].task, message.names)

    def proposed(self, node: AgentHandle, message: messages.Proposed) -> None:
        assert self._searcher
        self._searcher.record_proposal(message.answer)

    def add_slots(self, node: AgentHandle, rows: List[SlotInfo]) -> None:
        if self.packing:
            self.packing.add_slots(node, rows)
        for slot, number, label, has_gpu, *_ in rows:
            place = f"{node.name} {label}" if len(self._agents) > 1 else label
            device = self._devices.setdefault((node.number, number), _Device(node, number, place, has_gpu))
            if not device.is_retired:
                device.idle_slots.append(slot)
                self._health.add(device, has_gpu)
        self._record_devices()

    def close(self, grace: float) -> None:
        """Start no more tasks. `grace` is unused, and is there to match `Gang.close`."""
        self._is_closed = True
        self._loop.cancel(self._release_idle)

    def dispatch(self) -> None:
        """Start as many tasks as the idle slots can take."""
        if self.packing and not self._is_closed and self.packing.is_due:
            first = self._backlog.first()
            waiting = self._ledger.counts(self._start.shard).pending if self._backlog else 0
            self.packing.decide(waiting, None if first is None else self._tasks[first])
        while self._backlog and not self._is_closed and len(self._running) < self._most_at_once and self._start_one():
            pass
        if not self._expects_tasks and self._running and not self._is_winding_down and not self._is_closed:
            self._is_winding_down = True
            self._loop.after(_KEEP_IDLE_SECONDS, self._release_idle)

    def ended(self, node: AgentHandle, message: messages.TaskEnded) -> None:
        """Free a task's slots, record its end, and queue it again if it is to be retried."""
        task, attempt, slots = self._running.pop((node.number, message.slot))
        for device, slot in slots:
            device.busy -= 1
            if not device.is_retired:
                device.idle_slots.append(slot)
        device = slots[0][0]
        stopped_as = self._ledger.stopping.get(task)
        if message.outcome == "interrupted" and not stopped_as:
            device.idle_slots.clear()
            device.is_retired = True
        outcome = "interrupted" if message.outcome == "requeued" else message.outcome
        crowded = self.packing.plan_rerun(node, message) if self.packing and not stopped_as else None
        if crowded:
            retry = True
            outcome = "failed" if outcome == "succeeded" else outcome
        elif stopped_as:
            retry = False
            if outcome == "interrupted":  # If it has ended by itself first, that ending stands.
                outcome = stopped_as
        elif outcome == "interrupted":
            retry = not self._is_closed  # Its node is going away, or it has asked to run again.
        else:
            retry = outcome != "succeeded" and (device.is_retired or self._use_retry(task))
        if retry and not crowded:
            # The last retry is not spent on a GPU that may be the cause.
            is_last = self._retries_used.get(task) == self._settings.retries and len(self._devices) > 1
            self._backlog.put_back(task, (lambda on: not self._health.is_blamed_for(on, task)) if is_last else None)
        if outcome == "succeeded" and len(self.successes) < overwrites.MOST_TASKS:
            self.successes.append(overwrites.Success(self._ledger.running[task], time.time()))
        message = message._replace(outcome=outcome)
        self._recorder.task_ended(task, attempt, message, retry, crowded)
        if self.packing:
            self.packing.end(node, message, retry)
        if crowded:
            # It goes last. At the front, the GPU would have to drain for it again and again.
            # The generator looks at its state only when its turn comes, since it may be cancelled meanwhile.
            self._backlog.extend(each for each in [task] if self._ledger.states[each] in UNFINISHED)
        else:
            self._judge_device(device, task, message, is_stopped=bool(stopped_as))

    def _judge_device(self, device: _Device, task: int, ended: messages.TaskEnded, is_stopped: bool) -> None:
        """Let a task's ending speak for or against its device."""
        # A future has its answer by now, so a call must not be tried again on another GPU.
        judges_device = not (self._is_closed or self._job.takes_calls)
        if ended.outcome in ("succeeded", "pruned", "failed", "cancelled") and judges_device:
            # A task that was stopped for a reason of its own has not failed at once, however soon that was.
            seconds = math.inf if ended.cause or is_stopped else ended.seconds
            has_worked = ended.outcome in ("succeeded", "pruned")
            for decision in self._health.record(device, task, has_worked, seconds, time.monotonic()):
                self._apply_decision(decision)

    def lose(self, node: AgentHandle) -> bool:
        """Take back the tasks of a node that has gone, and tell whether the other nodes can go on."""
        for number, slot in list(self._running):
            if number == node.number:
                self.ended(node, messages.TaskEnded(slot, "interrupted", None, -1))
        for key in [key for key in self._devices if key[0] == node.number]:
            self._health.remove(self._devices.pop(key))
        if not self._is_closed:
            self._record_devices()
        awaits_a_node = any(not each.is_closed and not each.capacity for each in self._agents)
        return awaits_a_node or any(not device.is_retired for device in self._devices.values())

    def _open(self, name: str) -> IO[bytes]:
        return open(f"{self._start.folder}/{name}", "rb")

    def _create_searcher(self) -> "Searcher":
        from .search import Searcher

        return Searcher(self._settings, self._tasks, self._recorder)

    def _create_packing(self) -> "AutoPacking":
        from .packing import AutoPacking

        return AutoPacking(self._loop, self._start.shard, self._recorder)

    def _queue_added_tasks(self, change: Change) -> None:
        added = of_shard(self._start, self._job, change.added_tasks)
        if added:
            self._backlog.extend(task for task in added if self._ledger.states[task] in UNFINISHED)
            counts = self._ledger.counts(self._start.shard)
            for node in self._agents:
                node.send(messages.MoreTasks(counts.pending + counts.running))

    def _start_one(self) -> bool:
        """Start one task if possible, and tell whether another call might start more."""
        idle = [device for device in self._devices.values() if device.idle_slots and not self._is_full(device)]
        if len(idle) > 1:
            idle.sort(key=lambda device: device.busy)
        now = time.monotonic()
        for device in idle:
            rest = self._health.resting_until(device) - now
            if rest > 0:
                self._loop.after(min(rest, 1.0), self.dispatch)
                continue
            number = self._backlog.peek(device)
            if number is None:
                continue
            task = self._tasks[number]
            if task.awaited_sample is not None:  # Only now, so that the proposal rests on as many results as it can.
                assert self._searcher
                first_node = min((each.node for each in self._devices.values()), key=lambda node: node.number)
                self._searcher.ask(first_node, task.awaited_sample)
                continue
            if self._elements:
                task = task._replace(cores=self._elements.cores)
            slots = self._take_slots(device, number, task, idle)
            if slots:
                self._backlog.remove(number)
                self._launch(number, task, slots)
                return True
        if idle and not self._running and all(self._backlog.peek(device) is None for device in idle):
            self._backlog.unpin()  # No device that suits them is left.
            return True
        return False

    def _is_full(self, device: _Device) -> bool:
        return bool(self.packing and self.packing.is_full(device.node, device.number))

    def _take_slots(self, device: _Device, number: int, task: Task, idle: List[_Device]) -> List[Tuple[_Device, int]]:
        """Take a slot of the device, and others for the task's further cores. Return none if the task must wait."""
        if self.packing:
            slot = self.packing.choose_slot(device.node, device.idle_slots, number, task)
            if slot is None:
                return []
            device.idle_slots.remove(slot)
            device.idle_slots.insert(0, slot)
        devices = [device]
        if task.cores and device.node.slot_is_core:
            devices += [d for d in idle if d.node is device.node and d is not device][: task.cores - 1]
            if len(devices) < task.cores and any(key[0] == device.node.number for key in self._running):
                return []
        for each in devices:
            each.busy += 1
        return [(each, each.idle_slots.pop(0)) for each in devices]

    def _launch(self, number: int, task: Task, slots: List[Tuple[_Device, int]]) -> None:
        device, slot = slots[0]
        node = device.node
        attempt = self._ledger.attempts[number]
        self._running[node.number, slot] = _Attempt(number, attempt, slots)
        per_node = max(each.capacity for each in self._agents)
        slot_number = str(node.number * per_node + slot)
        env = {"GPUHOP_TASK": str(number), "GPUHOP_SLOT": slot_number, "GPUHOP_ATTEMPT": str(attempt)}
        if self._elements:
            env.update(self._elements.variables(number))
        elif self._job.kind == "sweep":
            env.update(
                LAUNCHER_JID=str(task.launcher_id),
                LAUNCHER_TSK_ID=slot_number,
                LAUNCHER_HOST_ID=str(node.number),
                LAUNCHER_NJOBS=str(self._job.tasks.get("lines", self._ledger.total)),
                LAUNCHER_PPN=str(per_node),
                LAUNCHER_NPROCS=str(per_node * len(self._agents)),
                LAUNCHER_NHOSTS=str(len(self._agents)),
            )
        now = round(time.time(), 3)
        event = {"event": "started", "task": number, "attempt": attempt, "place": device.label, "time": now}
        self._recorder.record(dict(event, members=self._start.members) if self._start.members > 1 else event)
        log = paths.task_log(number, attempt, self._start.member)
        argv = self._tasks.command(number, task, self._start.folder, self._job.id)
        parameters = task.parameters if self._env_has_placeholders else {}
        is_watched = not self._start.member  # The other pods of a task may well print nothing.
        wandb = self._job.tasks.get("wandb")
        wandb_config = wandb_command.config(wandb, task.parameters) if wandb else None
        call = self._calls.offsets[number] if self._calls else 0
        share_of_cores = self.packing.start(node, slot, number, task) if self.packing else None
        cores = task.cores or share_of_cores
        node.send(messages.RunTask(slot, number, argv, env, log, cores, parameters, is_watched, wandb_config, call))

    def _use_retry(self, task: int) -> bool:
        """Use up one of the task's retries, and tell whether it had one left."""
        used = self._retries_used.pop(task, 0)
        if used >= self._settings.retries or self._is_closed:
            return False
        self._retries_used[task] = used + 1
        return True

    def _apply_decision(self, decision: HealthDecision) -> None:
        """Queue the tasks that a `HealthDecision` names again, and retire its suspect if that is proved bad."""
        suspect = decision.suspect
        assert isinstance(suspect, _Device)
        # A task with retries left is queued again anyway.
        again = [task for task in decision.rerun if self._ledger.states[task] in (FAILED, PENDING)]
        if again:
            self._recorder.record({"event": "reopened", "shard": self._start.shard, "tasks": again})
        for task in again:
            self._backlog.put_back(task, lambda device: decision.witness in (None, device))
        if decision.witness is None:
            suspect.is_retired = True
            suspect.idle_slots.clear()
            self._recorder.note(
                f"{suspect.label} is retired: its tasks failed at once, and one of them then succeeded elsewhere. "
                "The others run again"
            )
            self._record_devices()
        elif again:
            self._recorder.note(f"tasks keep failing at once on {suspect.label}; trying task {again[0]} elsewhere")

    def _release_idle(self) -> None:
        """Give idle GPUs back to other jobs, once no task is left for them."""
        self._is_winding_down = False
        if self._expects_tasks or self._health.has_suspects:  # A suspect's tasks may have to run again.
            return
        if all(device.is_retired or not device.busy for device in self._devices.values()):
            return
        for node in self._agents:
            # Another node may be lost, and its tasks will need these.
            idle = [key for key, d in self._devices.items() if d.has_gpu and not d.busy and len(self._agents) == 1]
            for key in idle:
                self._health.remove(self._devices.pop(key))
            node.has_released_devices = True
            node.send(messages.ReleaseDevices([number for _, number in idle]))
        self._record_devices()

    def _record_devices(self) -> None:
        if self.packing:
            self.packing.keep_only([key for key, device in self._devices.items() if not device.is_retired])
        places = [device.label for device in self._devices.values() if not device.is_retired]
        self._recorder.record({"event": "devices", "shard": self._start.shard, "places": places})
