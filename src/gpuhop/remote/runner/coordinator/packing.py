"""This is the coordinator's part of `--per-gpu auto`: it connects the `Packer` with the agents and the journal."""

import time
from typing import Collection, Dict, List, Optional, Set, Tuple

from ...jobdir.packing import Limit, Packing
from ...jobdir.tasks import Task
from ...packing.gpu import Gpu
from ...packing.packer import Packer
from ...packing.peaks import Parameters
from ...system.files import Json
from ...system.loop import Loop
from .. import messages
from .agent_handle import AgentHandle
from .recorder import Recorder

_QUICKEST_SECONDS, _SLOWEST_SECONDS = 0.02, 0.25  # Between two decisions.
_PAUSE_PER_EFFORT = 50


class AutoPacking:
    """The dispatcher asks this for a slot before each task, and tells it of each ending."""

    def __init__(self, loop: Loop, shard: int, recorder: Recorder) -> None:
        self._loop = loop
        self._shard = shard
        self._recorder = recorder
        learned: Dict[str, Packing] = {each.gpu: each for each in recorder.ledger.packings.values()}
        self._packer = Packer(learned)
        self._devices: Dict[Tuple[int, int], Gpu] = {}  # By the numbers of the node and of the device.
        self._slots: Dict[Tuple[int, int], Gpu] = {}  # Likewise, by slot.
        self._leaving: Set[Tuple[int, int]] = set()  # The slots whose workers have been dismissed, and have yet to go.
        self._before_tasks: Dict[int, messages.UsageRead] = {}  # The reading of each node that has no slots yet.
        self._due_at = 0.0

    def add_slots(self, node: AgentHandle, rows: List[messages.SlotInfo]) -> None:
        for row in rows:
            key = node.number, row.device
            if key not in self._devices:
                self._devices[key] = self._packer.add_gpu(node.number, row.model, row.cores, time.monotonic())
            gpu = self._slots[node.number, row.slot] = self._devices[key]
            gpu.slots.append(row.slot)
        if node.number in self._before_tasks:
            self.usage_read(node, self._before_tasks.pop(node.number))

    def keep_only(self, devices: Collection[Tuple[int, int]]) -> None:
        """Leave the other devices out of all decisions."""
        for key, gpu in self._devices.items():
            if key not in devices:
                self._packer.remove_gpu(gpu)

    @property
    def is_due(self) -> bool:
        """Tell whether it is time for `decide`. The loop is woken for the next time."""
        left = self._due_at - time.monotonic()
        self._loop.after(left if left > 0 else _SLOWEST_SECONDS, self._wake)
        return left <= 0

    def decide(self, waiting: int, next_task: Optional[Task]) -> None:
        """Let the policy change the number, and put each change in the journal."""
        now, effort = time.monotonic(), time.process_time()
        for packing in self._packer.update(waiting, _parameters(next_task) if next_task else {}, now):
            event = {"event": "packing", "shard": self._shard, "time": round(time.time(), 3)}
            self._recorder.record({**event, **packing.to_json()})
        effort = time.process_time() - effort
        self._due_at = now + min(max(_PAUSE_PER_EFFORT * effort, _QUICKEST_SECONDS), _SLOWEST_SECONDS)

    def is_full(self, node: AgentHandle, device: int) -> bool:
        return self._packer.is_full(self._devices[node.number, device])

    def choose_slot(self, node: AgentHandle, idle_slots: List[int], number: int, task: Task) -> Optional[int]:
        """Return the one of a device's idle slots on which a task is to start now, or None if it must wait."""
        gpu = self._slots[node.number, idle_slots[0]]
        usable = (slot for slot in idle_slots if (node.number, slot) not in self._leaving)
        slot = min(usable, key=lambda each: (each not in gpu.idle_workers, each), default=None)
        obstacle = None if slot is None else self._packer.obstacle(gpu, slot, number, _parameters(task))
        if obstacle is None:
            return slot
        if not self._suits_an_idle_worker(node, gpu.host.gpus, number, task):
            gpus = gpu.host.gpus if obstacle is Limit.HOST_MEMORY else [gpu]
            self._dismiss_workers(node, {each for other in gpus for each in other.idle_workers} - {slot})
        return None

    def start(self, node: AgentHandle, slot: int, number: int, task: Task) -> Optional[int]:
        """Take note that a task starts. Return its share of the cores that it is bound to, if it is bound."""
        gpu = self._slots[node.number, slot]
        starts_worker = node.keeps_workers and slot not in gpu.idle_workers
        self._packer.started(gpu, slot, number, _parameters(task), starts_worker, time.monotonic())
        return max(gpu.bound_cores // self._packer.likely_number(gpu, number), 1) if gpu.bound_cores else None

    def plan_rerun(self, node: AgentHandle, ended: messages.TaskEnded) -> Optional[Json]:
        """Have a task run again if its neighbours may have failed it. Then return what the journal is to say."""
        gpu = self._slots[node.number, ended.slot]
        has_succeeded = ended.outcome == "succeeded"
        neighbors = self._packer.plan_rerun(gpu, ended.slot, ended.limit, has_succeeded, time.monotonic())
        return {"limit": ended.limit.value, "neighbors": neighbors} if ended.limit and neighbors else None

    def end(self, node: AgentHandle, ended: messages.TaskEnded, runs_again: bool) -> None:
        gpu = self._slots[node.number, ended.slot]
        self._packer.ended(gpu, ended.slot, ended.outcome, runs_again, time.monotonic())
        if ended.has_idle_worker:
            gpu.idle_workers.add(ended.slot)
        else:
            self._packer.worker_is_gone(gpu, ended.slot)
        if ended.limit and ended.outcome != "succeeded":
            # They keep the memory that their calls have needed, and the caches that filled the GPU.
            self._dismiss_workers(node, gpu.idle_workers)

    def progressed(self, node: AgentHandle, message: messages.Progressed) -> None:
        self._packer.progressed(self._slots[node.number, message.slot], message.slot, message.steps, time.monotonic())

    def usage_read(self, node: AgentHandle, message: messages.UsageRead) -> None:
        gpus = {device: gpu for (number, device), gpu in self._devices.items() if number == node.number}
        if gpus:
            self._packer.read(node.number, gpus, message.reading, time.monotonic())
        else:
            self._before_tasks[node.number] = message

    def workers_gone(self, node: AgentHandle, message: messages.WorkersGone) -> None:
        for slot in message.slots:
            self._leaving.discard((node.number, slot))
            self._packer.worker_is_gone(self._slots[node.number, slot], slot)

    def _suits_an_idle_worker(self, node: AgentHandle, gpus: List[Gpu], number: int, task: Task) -> bool:
        """Tell whether one of those GPUs can take a task as it is, so that no worker need go."""
        idle = ((gpu, slot) for gpu in gpus if not self._packer.is_full(gpu) for slot in gpu.idle_workers)
        usable = ((gpu, slot) for gpu, slot in idle if (node.number, slot) not in self._leaving)
        return any(not self._packer.obstacle(gpu, slot, number, _parameters(task)) for gpu, slot in usable)

    def _dismiss_workers(self, node: AgentHandle, slots: Collection[int]) -> None:
        staying = sorted(slot for slot in slots if (node.number, slot) not in self._leaving)
        if staying:
            self._leaving.update((node.number, slot) for slot in staying)
            node.send(messages.DismissWorkers(staying))

    def _wake(self) -> None:
        """Do nothing. Every turn of the loop ends with a dispatch."""


def _parameters(task: Task) -> Parameters:
    """Return what tells a task from others. For a line of a file, that is each of its words."""
    return task.parameters or {str(position): word for position, word in enumerate((task.line or "").split())}
