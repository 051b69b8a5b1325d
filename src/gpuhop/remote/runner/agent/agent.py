"""The agent owns one node's GPUs and processes. It knows nothing of the queue or the journal.

`runner/messages.py` has all that it takes and sends.
"""

import functools
import os
import signal
from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional, Set, Tuple, Type

from ...containers import own_gpus
from ...containers.runtime_commands import OWN_GPUS
from ...gpus import layout, pool
from ...jobdir import paths, workspace
from ...jobdir.batch_script import has_own_allocation
from ...system.commands import NoAnswer
from ...system.errors import GpuhopError, as_job_error, explain
from ...system.loop import Loop
from ...system.spawn import Environment, Launch
from .. import messages
from ..messages import AgentConfig
from ..orphans import START_VARIABLE, owner_name
from . import caches, node_setup, open_files, sampler
from .attach import AttachListener
from .devices import Devices, Slot
from .preflight import Preflight
from .tasks import NodeTasks

if TYPE_CHECKING:
    from .packing import NodePacking
    from .proposer import Proposer

_QUEUE_POLL_SECONDS = 0.5
_GROW_POLL_SECONDS = 2.0
_AFTER_A_HANG_SECONDS = 600.0


class Agent:
    """An agent locks the node's GPUs, runs setup and the preflight checks, and then runs the tasks it is sent."""

    def __init__(self, loop: Loop, send: Callable[[object], None], config: AgentConfig) -> None:
        config = _with_caches(config)
        self._loop = loop
        self._send = send
        self._config = config
        self._job = config.job
        self._settings = config.settings
        self._tasks = _choose_tasks(config)(loop, self._relay, config)
        self._devices: Optional[Devices] = None
        self._preflight = Preflight(loop, self._settings, send, self._preflight_passed)
        self._listener = AttachListener(loop, config, self._get_launch, lambda code: send(messages.ShellEnded(code)))
        self._sampler = sampler.Sampler(loop, self._settings, self._gpus_and_tasks, send)
        self._busy_slots: Set[int] = set()
        self._last_obstacles: List[str] = []
        self._proposer: Optional[Proposer] = None
        self._packing: Optional[NodePacking] = None
        self._has_offered_slots = False
        self._is_winding_down = False
        self._is_closing = False
        self._handlers: Dict[type, Callable[[Any], None]] = {
            messages.RunTask: self._run,
            messages.PrepareRanks: self._prepare_ranks,
            messages.StopTask: lambda message: self._tasks.stop(message.slot, message.code),
            messages.SignalScript: lambda message: self._tasks.signal_scripts(message.name),
            messages.ReleaseDevices: self._release,
            messages.DismissWorkers: self._dismiss_workers,
            messages.MoreTasks: self._make_room,
            messages.Propose: lambda message: self._start_proposer().ask(message.request),
            messages.Inspect: self._inspect,
            messages.Close: self._close,
        }
        loop.after(0, lambda: self._guarded(self._open))

    def receive(self, message: object) -> None:
        """Handle a message from the coordinator. After `Close`, all are ignored."""
        if not self._is_closing:
            self._guarded(lambda: self._handlers[type(message)](message))

    def _guarded(self, action: Callable[[], object]) -> None:
        """Run an action, and report its error to the coordinator as `Failed`."""
        try:
            action()
        except (GpuhopError, OSError) as error:
            self._send(messages.failed(error))

    def _relay(self, message: object) -> None:
        """Pass a message from `NodeTasks` on to the coordinator, and keep track of the busy slots."""
        if isinstance(message, messages.TaskEnded):
            self._busy_slots.discard(message.slot)
            message = self._packing.with_findings(message) if self._packing else message
        self._send(message)

    def _notify(self, text: str) -> None:
        self._send(messages.Notice(text))

    def _open(self) -> None:
        """Plan the node's layout, and begin to acquire its devices."""
        if self._is_closing:
            return
        self._tasks.check_workdir()
        given, container = self._config.pool, self._config.task_container
        if given is None and container and OWN_GPUS in container.command([]):
            given = own_gpus.by_uuid(pool.discover(os.environ))
        if has_own_allocation(self._job):
            self._layout = layout.of_allocation(self._settings, os.environ, given)
        else:
            self._layout = layout.plan(self._settings, self._job.kind == "sweep", os.environ, given)
            self._layout = open_files.fit(self._settings, self._layout)
        owner = owner_name(self._job.id, self._config.start)
        tasks = self._layout.slots if self._settings.ranks_per_gpu else self._config.tasks
        self._devices = Devices(
            self._loop, owner, self._settings, self._layout, tasks, self._notify, self._config.allocation_id
        )
        self._acquire()

    def _poll(self) -> None:
        self._guarded(self._acquire)

    def _acquire(self) -> None:
        """Try to lock GPUs. The first success leads on to setup, and a later one adds slots to a sweep."""
        assert self._devices
        is_first, were_open = not self._devices.slots, list(self._devices.open.values())
        try:
            slots = self._devices.acquire()
        except NoAnswer as error:  # Tasks that are running must not suffer for it.
            self._send(messages.Waiting(str(error)) if is_first else messages.Notice(str(error)))
            self._loop.after(_QUEUE_POLL_SECONDS if is_first else _AFTER_A_HANG_SECONDS, self._poll)
            return
        obstacles = self._devices.obstacles
        if not is_first:
            for label in sorted(
                {slot.device.label for slot in slots if slot.device.gpus and slot.device not in were_open}
            ):
                self._notify(f"{label} joins the sweep")
            self._offer_slots(slots)
        elif slots:
            if obstacles:
                self._notify("passed over: " + "; ".join(obstacles))
            for remark in self._devices.remarks:
                self._notify(f"{remark}, but it was given to this job, which uses it too")
            self._send(messages.Granted(self._layout.slots, self._layout.slot_is_core, self._tasks.keeps_workers))
            if self._layout.is_auto:
                from .packing import NodePacking

                self._packing = NodePacking(self._loop, self._config, self._devices, self._tasks, self._send)
            self._sampler.start(lambda: None if self._is_closing else self._guarded(self._run_setup))
        else:
            if obstacles and obstacles != self._last_obstacles:
                self._last_obstacles = obstacles
                self._send(messages.Waiting("waiting for GPUs: " + "; ".join(obstacles)))
            self._loop.after(_QUEUE_POLL_SECONDS, self._poll)

    def _gpus_and_tasks(self) -> List[Tuple[pool.Gpu, int]]:
        """Return each GPU to sample, with the number of tasks on it.

        On a plain machine, an idle GPU goes back to other jobs. A scheduler's GPUs stay the job's, used or not.
        """
        assert self._devices
        gpus = self._devices.gpus
        if self._settings.is_scheduled:
            opened = [gpu for slot in self._devices.slots for gpu in slot.device.gpus]
            allotted = self._layout.most_devices * self._layout.gpus_per_device
            gpus = list(dict.fromkeys(opened + self._layout.candidates))[:allotted]
        busy = [gpu for slot in self._busy_slots for gpu in self._devices.slots[slot].device.gpus]
        return [(gpu, busy.count(gpu)) for gpu in gpus]

    def _offer_slots(self, slots: List[Slot]) -> None:
        """Tell the coordinator that these slots are ready, and poll for more GPUs if the job can use them."""
        assert self._devices
        self._has_offered_slots = True
        if slots:
            self._send(messages.SlotsReady([_describe(slot) for slot in slots], slots[0].port.free_number()))
        if self._devices.can_grow:
            self._loop.after(_GROW_POLL_SECONDS, self._poll)

    def _release(self, message: messages.ReleaseDevices) -> None:
        assert self._devices
        self._loop.cancel(self._poll)
        self._is_winding_down = True
        for number in message.devices:
            slots = [slot for slot in self._devices.slots if slot.device.number == number]
            release = functools.partial(self._release_vacated, number)
            self._tasks.vacate(slots, functools.partial(self._guarded, release))

    def _release_vacated(self, number: int) -> None:
        assert self._devices
        self._devices.release(number)
        if not (self._is_winding_down or self._is_closing):  # More tasks have come while its workers exited.
            self._acquire()

    def _dismiss_workers(self, message: messages.DismissWorkers) -> None:
        assert self._devices
        slots = [self._devices.slots[number] for number in message.slots]
        self._tasks.vacate(slots, lambda: self._send(messages.WorkersGone(message.slots)))

    def _make_room(self, message: messages.MoreTasks) -> None:
        """Open the slots, and take the GPUs, that the sweep can use now that it has more tasks."""
        self._config = self._config._replace(tasks=message.tasks)
        self._is_winding_down = False
        if self._devices:
            self._devices.expect(message.tasks)
            if self._has_offered_slots and self._devices.can_grow:
                self._acquire()

    def _start_proposer(self) -> "Proposer":
        from .proposer import Proposer

        assert self._devices
        if self._proposer is None:
            launch = self._tasks.launch_for_helper(self._devices)
            self._proposer = Proposer(self._loop, self._config, launch, self._send)
        return self._proposer

    def _run_setup(self) -> None:
        assert self._devices
        commands = node_setup.commands(self._config)
        if commands:
            log = paths.setup_log(self._config.start, self._config.node)
            self._tasks.set_up(commands, log, self._devices, self._setup_ended)
        else:
            self._run_preflight()

    def _setup_ended(self, code: int, env: Optional[Environment]) -> None:
        if env is None and not self._is_closing:
            self._guarded(lambda: self._send(node_setup.failure(self._config, code)))
        elif not self._is_closing:
            self._guarded(self._run_preflight)

    def _run_preflight(self) -> None:
        assert self._devices
        if self._config.node or self._config.task_container:
            self._preflight_passed()
        else:
            self._preflight.start(self._tasks.launch_for_helper(self._devices), self._devices.gpus, self._config.folder)

    def _preflight_passed(self) -> None:
        """Open the attach socket and offer the slots, now that the preflight checks have passed."""
        assert self._devices
        try:
            self._listener.open()
        except OSError as error:
            self._listener.close()
            reason = f"cannot attach to the job: {explain(error, '/tmp')}"
            if self._settings.is_shell:
                self._send(messages.Failed(reason, as_job_error(error).cause))
            else:
                self._send(messages.Notice(reason))
        if self._job.sampler_env and not (self._config.node or self._settings.stage):
            self._guarded(self._start_proposer)  # Optuna is imported while the first samples run.
        offer = functools.partial(self._offer_slots, self._devices.slots)
        if self._packing:
            self._packing.after_first_reading(functools.partial(self._guarded, offer))
        else:
            offer()

    def _get_launch(self) -> Launch:
        assert self._devices
        return self._tasks.launch_for_attach(self._devices)

    def _inspect(self, message: messages.Inspect) -> None:
        from .inspection import inspect_node

        assert self._devices
        marker_variables = {START_VARIABLE: owner_name(self._job.id, self._config.start)}
        path = self._tasks.launch_for_helper(self._devices).env.get("PATH")
        self._send(messages.Inspected(inspect_node(self._config.node_name, self._devices.gpus, marker_variables, path)))

    def _run(self, message: messages.RunTask) -> None:
        assert self._devices
        self._busy_slots.add(message.slot)
        if self._packing:
            self._packing.started(message)
        self._tasks.run(self._devices.slots[message.slot], message)

    def _prepare_ranks(self, message: messages.PrepareRanks) -> None:
        assert self._devices
        self._busy_slots.update(slot.number for slot in self._devices.slots)
        self._tasks.prepare_ranks(self._devices.slots, message)
        self._send(messages.RanksReady(self._tasks.variables_for_launcher()))

    def _close(self, message: messages.Close) -> None:
        self._is_closing = True
        self._loop.cancel(self._poll)
        self._sampler.stop()
        self._listener.close()
        if self._proposer:
            self._proposer.close()
        if self._packing:
            self._packing.close()
        is_early, was_signalled = message.is_early, message.was_signalled
        default_signal = self._settings.save_signal if was_signalled else "SIGTERM"
        number = signal.Signals[message.signal or default_signal]
        self._tasks.close(number, is_early, was_signalled, lambda: self._preflight.finish(is_early, self._finish))

    def _finish(self) -> None:
        if self._devices:
            self._guarded(self._devices.release_all)
        self._send(messages.Closed())


def _describe(slot: Slot) -> messages.SlotInfo:
    device = slot.device
    model = device.gpus[0].name if device.gpus else ""
    return messages.SlotInfo(slot.number, device.number, device.label, bool(device.gpus), model, len(slot.cpus))


def _choose_tasks(config: AgentConfig) -> Type[NodeTasks]:
    if config.calls is None:
        return NodeTasks
    from .calls import NodeCalls

    return NodeCalls


def _with_caches(config: AgentConfig) -> AgentConfig:
    """Return the config with the variables for caches. Only here, inside the image, are the image's own known."""
    settings, container = config.settings, config.task_container
    is_as_under_sbatch = has_own_allocation(config.job)  # Its caches are where its earlier runs have left them.
    if not settings.image and (is_as_under_sbatch or not settings.caches):
        return config
    defaults = caches.defaults(workspace.root(config.folder), settings, {**os.environ, **config.env, **settings.env})
    if container:
        container = container._replace(defaults=defaults)
    return config._replace(env={**defaults, **config.env}, task_container=container)
