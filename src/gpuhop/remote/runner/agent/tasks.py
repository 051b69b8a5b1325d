"""This module starts and stops the processes on one node: setup, tasks and ranks."""

import contextlib
import errno
import functools
import os
import signal
from typing import TYPE_CHECKING, Callable, Dict, List, Optional, Sequence, Set, Tuple

from ...checks.findings import Finding
from ...containers.per_task import WrappingSpawner
from ...gpus.pool import CUDA
from ...jobdir import paths, wandb_command, workspace
from ...stopping.sentinel import Sentinel
from ...system import processes
from ...system.errors import GpuhopError
from ...system.loop import Loop
from ...system.spawn import Environment, Launch, Spawner
from .. import messages, setup
from ..messages import AgentConfig
from ..orphans import START_VARIABLE, open_marker_file, owner_name
from . import frameworks, launcher_options, node_orphans
from .devices import Devices, Slot
from .empty_files import EmptyFiles
from .log_pipe import LogPipe
from .memory import OomBlame
from .node_ranks import NodeRanks
from .process_group import Exit, Hooks, ProcessGroup
from .task_env import TaskEnvironment

if TYPE_CHECKING:
    from .batch_script import ScriptRuns
    from .warm import Forks
    from .watched_tasks import WatchedTasks

_NOT_FOUND, _NOT_RUNNABLE = 127, 126
_TASK_FAULTS = (errno.ENOENT, errno.EACCES, errno.ENOTDIR, errno.E2BIG, errno.ELOOP, errno.ENAMETOOLONG)


class NodeTasks:
    """This starts each process, and reports how each task ended."""

    def __init__(self, loop: Loop, send: Callable[[object], None], config: AgentConfig) -> None:
        job, settings = config.job, config.settings
        self._loop = loop
        self._send = send
        self._config = config
        self._job = job
        self._settings = settings
        self._folder = config.folder
        self._owner = owner_name(job.id, config.start)
        self._workdir = workspace.workdir(self._folder, job)
        self._is_wrapped = config.task_container is not None
        self._spawner = self._choose_spawner()
        self._env = TaskEnvironment(config, self._workdir)
        self._oom = OomBlame()
        self._empty_files = EmptyFiles(loop, self._folder) if job.kind == "sweep" else None
        self._running: Dict[int, ProcessGroup] = {}
        self._marker_fds = open_marker_file(self._owner)
        self._is_profiled = settings.profile and not settings.stage
        self._forks = self._choose_forks() if settings.warm else None
        self._awaiting_fork: Dict[int, Tuple[Slot, messages.RunTask]] = {}  # By slot.
        self._scripts: Optional[ScriptRuns] = None  # For a batch script, from its first run.
        self._watched = self._create_watches() if settings.watches_tasks else None
        self._shell_code: Optional[int] = None
        self._may_have_orphans = False
        self._ranks = NodeRanks(config, self._owner, self._workdir)
        self._sentinel = Sentinel(loop) if config.scheduler else None
        self._when_idle: Optional[Callable[[], None]] = None

    @property
    def keeps_workers(self) -> bool:
        """Tell whether a slot's process makes so many calls that its start hardly counts."""
        return False

    def leaders(self) -> Dict[int, int]:
        """Return, by slot, the first process of each running task."""
        return {slot: group.leader for slot, group in self._running.items()}

    def idle_workers(self) -> Dict[int, int]:
        """Return, by slot, the process of each worker that waits for a call."""
        return {}

    def check_workdir(self) -> None:
        if not self._is_wrapped and not os.path.isdir(self._workdir):
            where = "in the image" if self._settings.image else f"on {os.uname().nodename}"
            raise GpuhopError(f"the working folder {self._workdir} does not exist {where}")

    def set_up(
        self, commands: Sequence[str], log: str, devices: Devices, done: Callable[[int, Optional[Environment]], None]
    ) -> None:
        """Run the setup commands. What they export becomes the environment of every task."""
        log_pipe = self._open_log(log)

        def ended(code: int, env: Optional[Environment]) -> None:
            if env is not None:
                self._env.adopt(env)
            log_pipe.finish(lambda: done(code, env))

        self._may_have_orphans = True
        lock_fds = [fd for device in devices.open.values() for fd in device.keep_fds]
        with log_pipe:
            launch = Launch(
                [], {**self._env.shared, **devices.variables_for_all()}, self._workdir, log_pipe.fd, lock_fds
            )
            setup.run(self._loop, self._spawner, commands, launch, ended)

    def launch_for_helper(self, devices: Devices) -> Launch:
        """Return the environment and folder for a helper that must see what tasks see.

        The helper is not marked as one of the start's processes.
        """
        env = {name: value for name, value in self._env.for_node().items() if name != START_VARIABLE}
        return Launch([], {**env, **devices.variables_for_all()}, self._workdir, 2)

    def launch_for_attach(self, devices: Devices) -> Launch:
        """Return the environment and folder for an attached client: those of a run's task, or else with all GPUs."""
        self._may_have_orphans = True
        if self._job.kind == "run" and len(devices.slots) == 1:
            env = self._env.for_task(devices.slots[0], 0, frameworks.read_command([], self._workdir), {})
        else:
            env = {**self._env.for_node(), **devices.variables_for_all()}
        return Launch([], env, self._workdir, 2)

    def run(self, slot: Slot, message: messages.RunTask) -> None:
        """Start a task on a slot."""
        self._start_process(slot, message)

    def vacate(self, slots: Sequence[Slot], done: Callable[[], None]) -> None:
        """Call `done` once no process is left on these idle slots."""
        done()

    def _start_process(self, slot: Slot, message: messages.RunTask, input_fd: Optional[int] = None) -> None:
        """Start a task's process, from a fork server where that is possible."""
        task = message.task
        if self._empty_files:
            self._empty_files.reuse_folder_for(task)
        if self._job.script:
            self._run_script(slot, message)
            return
        command = frameworks.read_command(message.argv, self._workdir)
        env = self._env.for_task(slot, task, command, message.env, message.cores, message.parameters)
        env = self._profiled(env, message.argv)
        if message.wandb_config is not None:
            wandb_command.write_files(env["GPUHOP_OUT"], message.wandb_config)
            message = message._replace(argv=wandb_command.with_variables(message.argv, env))
        fault = frameworks.gpu_fault(command, slot.device.gpus, env.get(CUDA, ""))
        if fault and self._settings.check and fault.code not in self._settings.allow:
            self._loop.after(0, lambda: self._refuse(slot, fault))
            return
        argv = in_workdir = launcher_options.add(message.argv, command.calls, env)
        if self._job.task_dirs:
            argv = workspace.in_own_copy(self._folder, self._job, task, argv)
        launch = Launch(argv, env, self._workdir, -1, [*slot.device.keep_fds, *self._marker_fds], slot.cpus, input_fd)
        if self._forks is None:
            self._start(slot, message, launch, None)
            return

        def forked(start: Optional[Callable[[Launch], int]]) -> None:
            # A task that was cancelled while it waited may have left its slot to another.
            if self._awaiting_fork.get(slot.number, (slot, None))[1] is message:
                del self._awaiting_fork[slot.number]
                try:
                    self._start(slot, message, launch, start)
                except OSError as error:
                    self._send(messages.failed(error))

        copy = workspace.own_copy(self._folder, self._job, task) if self._job.task_dirs else None
        self._awaiting_fork[slot.number] = slot, message
        self._forks.obtain(launch._replace(argv=in_workdir), copy, forked)

    def _run_script(self, slot: Slot, message: messages.RunTask) -> None:
        from .batch_script import ScriptRuns

        try:
            self._scripts = self._scripts or ScriptRuns(self._loop, self._send, self._config, self._env)
            launch = Launch([], {}, self._workdir, -1, [*slot.device.keep_fds, *self._marker_fds], slot.cpus)
            launch = self._scripts.prepare(slot, message, launch)
        except (GpuhopError, OSError) as error:
            self._send(messages.failed(error))
            self._send(messages.TaskEnded(slot.number, "interrupted", None, 0.0))
        else:
            self._start(slot, message, launch, None)

    def signal_scripts(self, name: Optional[str]) -> None:
        if self._scripts:
            self._scripts.send_signal(name)

    def _refuse(self, slot: Slot, fault: Finding) -> None:
        """Stop the job with a finding, in place of starting a task."""
        self._send(messages.Checked([fault]))
        self._ended(slot, Exit(0, 0.0, "interrupted"), ran_out_of_memory=False)

    def _start(
        self, slot: Slot, message: messages.RunTask, launch: Launch, start_warm: Optional[Callable[[Launch], int]]
    ) -> None:
        """Start a task's process. A command that cannot be run ends the task with 126 or 127, as in a shell."""
        task, argv = message.task, launch.argv
        if self._watched and message.is_watched:
            self._watched.begin(message)
        with self._open_task_log(message, launch) as log_pipe:
            kills, launch = self._oom.kills(), launch._replace(log_fd=log_pipe.fd, output_fd=log_pipe.output_fd)
            try:
                pid = 0
                with contextlib.suppress(ConnectionError):  # The fork was killed before it began.
                    pid = start_warm(launch) if start_warm else 0
                pid = pid or self._spawner.start(launch)
            except OSError as error:
                if error.errno not in _TASK_FAULTS or error.filename == self._workdir:
                    raise
                reason = _explain_start_error(argv[0], error)
                os.write(log_pipe.fd, os.fsencode(f"gpuhop: cannot run {argv[0][:200]}: {reason}\n"))
                failure = Exit(_NOT_FOUND if error.errno == errno.ENOENT else _NOT_RUNNABLE, 0.0, None)
                self._loop.after(
                    0, lambda: log_pipe.finish(lambda: self._ended(slot, failure, ran_out_of_memory=False))
                )
            else:
                self._monitor(slot, task, pid, kills, log_pipe)

    def _open_task_log(self, message: messages.RunTask, launch: Launch) -> LogPipe:
        if self._scripts:
            return self._scripts.output.open_log(message.log, launch)
        return self._open_log(message.log, is_lazy=bool(self._empty_files))

    def prepare_ranks(self, slots: List[Slot], message: messages.PrepareRanks) -> None:
        """Prepare the node's ranks, which a launcher will start."""
        self._may_have_orphans = True
        command = frameworks.read_command(message.argv, self._workdir)

        def environment(slot: Slot, rank: int) -> Environment:
            return self._profiled(self._env.for_rank(slot, command, message.env, rank, message.size), message.argv)

        self._ranks.prepare(slots, message, environment)

    def variables_for_launcher(self) -> Environment:
        """Return the variables of the user's that may be meant for the launcher of the ranks."""
        return {name: value for name, value in self._env.chosen().items() if name.startswith(("SLURM_", "PMI"))}

    def stop(self, slot: int, code: Optional[int]) -> None:
        """Stop the task on a slot. With `code`, it has only held the slot for a shell, and takes that exit code."""
        if slot in self._awaiting_fork:
            self._withdraw(slot)
        elif slot in self._running:
            self._shell_code = code
            if code is None:
                self._running[slot].stop("interrupted")
            else:
                self._running[slot].stop("failed" if code else "succeeded")

    def close(self, number: signal.Signals, is_early: bool, was_signalled: bool, done: Callable[[], None]) -> None:
        """Stop all that runs with the signal `number`. `was_signalled` says that a scheduler has sent us TERM."""
        terminated = self._terminated_by_slurm() if was_signalled else set()
        if self._scripts and number == signal.SIGTERM:
            terminated |= self._scripts.terminate_steps(was_signalled)

        def stop_orphans() -> None:
            if self._may_have_orphans or is_early:
                grace = self._settings.grace
                node_orphans.stop(self._loop, self._owner, self._ranks, number, grace, terminated, clean_up)
            else:
                finish()

        def clean_up() -> None:
            self._spawner.clean_up({})
            self._ranks.remove_scripts()
            finish()

        def finish() -> None:
            if self._empty_files:
                self._empty_files.finish()
            if self._oom.has_unexplained_kills and not self._ranks.are_prepared:
                self._notify("the job ran out of memory, and a process was killed that no task can be blamed for")
            done()

        if self._forks:
            self._forks.close()
        for slot in list(self._awaiting_fork):
            self._withdraw(slot)
        self._when_idle = stop_orphans
        for group in self._running.values():
            group.stop("interrupted", number, terminated)
        if not self._running:
            self._loop.after(0, stop_orphans)

    def _withdraw(self, number: int) -> None:
        """End the task that waits for a fork on that slot."""
        slot, _ = self._awaiting_fork.pop(number)
        self._ended(slot, Exit(0, 0.0, "interrupted"), ran_out_of_memory=False)

    def _terminated_by_slurm(self) -> Set[int]:
        """Return the processes that have had TERM from Slurm already.

        Slurm signals each rank itself and, in some versions and set-ups, every process of the job.
        """
        if self._sentinel and self._sentinel.was_terminated():
            return set(processes.all_processes())
        return self._ranks.running()

    def _choose_spawner(self) -> Spawner:
        if self._config.task_container is None:
            return Spawner()
        return WrappingSpawner(self._config.task_container, list(self._config.launch_prefix))

    def _choose_forks(self) -> Optional["Forks"]:
        if self._is_wrapped:
            self._notify("--warm: tasks run cold, since the image has no Python that the runner could use")
            return None
        if self._is_profiled:
            if not self._config.node:
                self._notify("--warm: tasks run cold, since --profile must be there when Python starts")
            return None
        from .warm import Forks

        log = paths.warm_log(self._config.start)
        return Forks(self._loop, self._folder, self._settings.preload, lambda: self._open_log(log), self._notify)

    def _create_watches(self) -> "WatchedTasks":
        from .watched_tasks import WatchedTasks

        def fail(slot: int) -> bool:
            group = self._running.get(slot)
            if group is None or group.is_being_stopped:
                return False
            group.stop("failed")
            return True

        return WatchedTasks(self._loop, self._config, self._send, fail)

    def _profiled(self, env: Environment, argv: Sequence[str]) -> Environment:
        """Return the environment with the profiler's variables added, if the job is profiled."""
        if not self._is_profiled:
            return env
        from . import profiling

        is_first = env["GPUHOP_TASK"] == "0" and env.get("RANK", env["PET_NODE_RANK"]) == "0"
        warning = profiling.pythonpath_warning(argv, self._workdir) if is_first else None
        if warning:
            self._notify(warning)
        if self._job.parent and env["GPUHOP_ATTEMPT"] == "0":
            profiling.drop_inherited(env["GPUHOP_OUT"])
        return {**env, **profiling.variables(self._settings, self._folder, env)}

    def _markers(self, task: int) -> Dict[str, str]:
        """Return the variables by which a task's processes are known."""
        return {START_VARIABLE: self._owner, "GPUHOP_TASK": str(task)}

    def _monitor(self, slot: Slot, task: int, pid: int, kills_before: int, log_pipe: LogPipe) -> None:
        """Monitor a task that has just started."""
        finish = functools.partial(self._finish, slot, task, log_pipe)
        self._monitor_group(slot, task, pid, kills_before, log_pipe, self._markers(task), finish)

    def _monitor_group(
        self,
        slot: Slot,
        task: int,
        pid: int,
        kills_before: int,
        log_pipe: LogPipe,
        marker_variables: Dict[str, str],
        finish: Callable[[Exit, bool], None],
    ) -> ProcessGroup:
        """Monitor new processes. At their end, tell `finish` how they exited and whether they ran out of memory."""
        is_to_blame = self._oom.watch(kills_before, is_alone=not self._running)

        def gone(result: Exit) -> None:
            if result.stopped:
                self._spawner.clean_up(marker_variables)
            log_pipe.finish(functools.partial(finish, result, is_to_blame(result.code)))

        def lingering() -> None:
            self._notify(
                f"the command of task {task} has ended, but it left processes running (group {pid}). "
                f"{slot.device.label} stays taken until they end"
            )

        hooks = Hooks(gone, lingering, is_wrapped=self._is_wrapped, ends_with_leader=bool(self._scripts))
        if slot.device.mps:
            hooks = hooks._replace(before_kill=slot.device.mps.detach_clients)
        group = self._running[slot.number] = ProcessGroup(
            self._loop, pid, marker_variables, self._settings.grace, hooks
        )
        group.limit(self._settings.task_time)
        if self._scripts:
            self._scripts.started(slot.number, group)
        return group

    def _finish(self, slot: Slot, task: int, log_pipe: LogPipe, result: Exit, ran_out_of_memory: bool) -> None:
        """End a task whose output is all in its log."""
        if log_pipe.has_lost_output:  # The job is being stopped, and `resume` must run the task again.
            result = result._replace(stopped=result.stopped or "interrupted")
        if self._empty_files and not (result.code or result.stopped or ran_out_of_memory):
            self._empty_files.task_succeeded(task, log_pipe, self._markers(task))
        else:
            log_pipe.create()
        self._ended(slot, result, ran_out_of_memory)

    def _ended(self, slot: Slot, result: Exit, ran_out_of_memory: bool) -> None:
        if result.stopped:
            outcome = result.stopped
        elif ran_out_of_memory:
            outcome = "oom"
        else:
            outcome = "failed" if result.code else "succeeded"
        code = result.code if self._shell_code is None else self._shell_code
        if self._scripts:
            outcome = self._scripts.ended(slot.number, outcome, result.seconds)
            code = code or int(outcome == "failed")
        ended = messages.TaskEnded(slot.number, outcome, code, result.seconds)
        if self._watched:
            self._watched.end(ended, self._free_slot)
        else:
            self._free_slot(ended)

    def _free_slot(self, ended: messages.TaskEnded) -> None:
        was_running = self._running.pop(ended.slot, None)
        self._send(ended)
        if self._when_idle and was_running and not self._running:
            self._loop.after(0, self._when_idle)

    def _open_log(self, log: str, is_lazy: bool = False) -> LogPipe:
        return LogPipe(self._loop, f"{self._folder}/{log}", self._send, is_lazy)

    def _notify(self, text: str) -> None:
        self._send(messages.Notice(text))


def _explain_start_error(program: str, error: OSError) -> str:
    """Explain why a program could not be run."""
    if error.errno == errno.ENOENT and "/" in program and os.path.exists(program):
        return "the interpreter on its #! line is missing, or the file has Windows line endings"
    if error.errno == errno.ENOENT and " " in program:
        return "command not found. No shell reads this command; for one, write: -- bash -c 'COMMAND'"
    return str(error.strerror)
