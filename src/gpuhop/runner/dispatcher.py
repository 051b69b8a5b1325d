"""Put tasks on slots, and decide what each ending means: done, retry, or a bad device."""

import time
from typing import Callable, Dict, Iterator, List, NamedTuple, Tuple

from ..formats import paths
from ..formats.files import Json
from ..formats.journal import FAILED, INTERRUPTED, PENDING, Ledger
from ..formats.request import Job, Submission
from ..formats.tasks import Task, TaskList
from .backlog import Backlog
from .health import Health, Verdict
from .loop import Loop
from .recorder import Recorder
from .starts import Start

# An idle GPU is kept this long after the queue empties, for a retry, and then goes to other jobs.
_KEEP_IDLE_SECONDS = 2.0


class Node:
    def __init__(self, number: int, send: Callable[[Json], None]) -> None:
        self.number = number
        self.send = send
        self.capacity = 0
        self.slot_is_core = False
        self.is_closed = False


class _Device:
    def __init__(self, node: Node, number: int, label: str, has_gpu: bool) -> None:
        self.node = node
        self.number = number
        self.label = label
        self.has_gpu = has_gpu
        self.idle_slots: List[int] = []
        self.busy = 0
        self.is_retired = False


class _Attempt(NamedTuple):
    task: int
    attempt: int
    slots: List[Tuple[_Device, int]]  # Its own, then any that it holds for their cores.


class Dispatcher:
    def __init__(
        self, loop: Loop, start: Start, job: Job, submission: Submission, ledger: Ledger, recorder: Recorder
    ) -> None:
        self._loop = loop
        self._start = start
        self._job = job
        self._submission = submission
        self._ledger = ledger
        self._recorder = recorder
        self._tasks = TaskList(job.tasks, lambda: open(f"{start.folder}/{paths.TASKS}", "rb"))  # noqa: SIM115
        self._backlog = Backlog(iter(()))
        self._health = Health()
        self._devices: Dict[Tuple[int, int], _Device] = {}
        self._running: Dict[Tuple[int, int], _Attempt] = {}
        self._retries_used: Dict[int, int] = {}
        self._is_winding_down = False
        self._is_closed = False

    @property
    def is_done(self) -> bool:
        return not self._backlog and not self._running

    def reopen(self) -> int:
        """Queue what this start has to run. Returns how many tasks that is."""
        shard, only = self._start.shard, self._submission.only
        mine = range(shard, self._job.total, self._job.shards)
        chosen = None if only is None else [task for task in only if task in mine]
        self._recorder.record({"event": "reopened", "shard": shard, "tasks": chosen})

        def unfinished() -> Iterator[int]:
            states = self._ledger.states
            return (task for task in (mine if chosen is None else chosen) if states[task] in (PENDING, INTERRUPTED))

        self._backlog = Backlog(unfinished())
        return self._ledger.counts(shard)["pending"] if chosen is None else len(list(unfinished()))

    def add_slots(self, node: Node, rows: List[Tuple[int, int, str, bool]]) -> None:
        for slot, number, label, has_gpu in rows:
            device = self._devices.setdefault((node.number, number), _Device(node, number, label, has_gpu))
            device.idle_slots.append(slot)
            self._health.add(device, has_gpu)
        self._record_devices()

    def close(self) -> None:
        self._is_closed = True
        self._loop.cancel(self._release_idle)

    def dispatch(self) -> None:
        while self._backlog and not self._is_closed and self._start_one():
            pass
        if not self._backlog and self._running and not self._is_winding_down and not self._is_closed:
            self._is_winding_down = True
            self._loop.after(_KEEP_IDLE_SECONDS, self._release_idle)

    def ended(self, node: Node, message: Json) -> None:
        task, attempt, slots = self._running.pop((node.number, message["slot"]))
        for device, slot in slots:
            device.busy -= 1
            if not device.is_retired:
                device.idle_slots.append(slot)
        device = slots[0][0]
        outcome = message["stopped"] or ("failed" if message["code"] else "succeeded")
        if not self._recorder.check_disk():
            outcome = "interrupted"
        event = {
            "event": "ended",
            "task": task,
            "attempt": attempt,
            "outcome": outcome,
            "code": message["code"],
        }
        event["seconds"] = round(message["seconds"], 3)
        if outcome in ("failed", "timeout") and (device.is_retired or self._use_retry(task)):
            event["retry"] = True
            self._backlog.put_back(task)
        self._recorder.record(event)
        if outcome in ("succeeded", "failed") and not self._is_closed:
            now = time.monotonic()
            for verdict in self._health.record(device, task, outcome == "succeeded", message["seconds"], now):
                self._carry_out(verdict)

    def _start_one(self) -> bool:
        idle = [device for device in self._devices.values() if device.idle_slots]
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
            slots = self._take_slots(device, task, idle)
            if slots:
                self._backlog.remove(number)
                self._launch(number, task, slots)
                return True
        if idle and not self._running and all(self._backlog.peek(device) is None for device in idle):
            self._backlog.unpin()  # The device that a trial was meant for is gone.
            return True
        return False

    def _take_slots(self, device: _Device, task: Task, idle: List[_Device]) -> List[Tuple[_Device, int]]:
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
        slot_number = str(node.number * node.capacity + slot)
        env = {"GPUHOP_TASK": str(number), "GPUHOP_SLOT": slot_number, "GPUHOP_ATTEMPT": str(attempt)}
        if self._job.kind == "sweep":
            env.update(
                LAUNCHER_JID=str(task.launcher_id),
                LAUNCHER_TSK_ID=slot_number,
                LAUNCHER_HOST_ID=str(node.number),
                LAUNCHER_NJOBS=str(self._job.tasks.get("lines", self._job.total)),
                LAUNCHER_PPN=str(node.capacity),
                LAUNCHER_NPROCS=str(node.capacity),
                LAUNCHER_NHOSTS="1",
            )
        now = round(time.time(), 3)
        self._recorder.record(
            {"event": "started", "task": number, "attempt": attempt, "place": device.label, "time": now}
        )
        log = paths.task_log(number, attempt)
        node.send(
            {
                "do": "run",
                "slot": slot,
                "task": number,
                "argv": task.argv,
                "env": env,
                "log": log,
                "cores": task.cores,
            }
        )

    def _use_retry(self, task: int) -> bool:
        used = self._retries_used.pop(task, 0)
        if used >= self._submission.settings.retries or self._is_closed:
            return False
        self._retries_used[task] = used + 1
        return True

    def _carry_out(self, verdict: Verdict) -> None:
        suspect = verdict.suspect
        assert isinstance(suspect, _Device)
        # A task with retries left is on its way round again anyway.
        again = [task for task in verdict.rerun if self._ledger.states[task] in (FAILED, PENDING)]
        if again:
            self._recorder.record({"event": "reopened", "shard": self._start.shard, "tasks": again})
        for task in again:
            self._backlog.put_back(task, only_on=verdict.witness)
        if verdict.witness is None:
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
        self._is_winding_down = False
        if self._backlog:
            return
        working = {device.node for device in self._devices.values() if device.busy and not device.is_retired}
        for key, device in list(self._devices.items()):
            if device.has_gpu and not device.busy and working:
                del self._devices[key]
                self._health.remove(device)
                device.node.send({"do": "release", "devices": [device.number]})
                self._record_devices()
        for node in working:
            node.send({"do": "release", "devices": []})  # It need look for no more GPUs.

    def _record_devices(self) -> None:
        places = [device.label for device in self._devices.values() if not device.is_retired]
        self._recorder.record({"event": "devices", "shard": self._start.shard, "places": places})
