"""This module follows each run of a batch script: its start, its --signal, its requeue and its end."""

import os
import shutil
import signal
import tempfile
from typing import Callable, Dict, List, Optional, Set

from ... import schedulers
from ...batch_script import emulation, file_names, request, values
from ...gpus import pool
from ...jobdir import paths
from ...jobdir.batch_script import script_of
from ...stopping import procfs
from ...system import files, processes
from ...system.errors import GpuhopError
from ...system.loop import Loop
from ...system.spawn import Launch
from .. import messages
from ..messages import AgentConfig
from .devices import Slot
from .process_group import ProcessGroup
from .script_env import ScriptEnvironment
from .script_output_files import ScriptOutputFiles
from .task_env import TaskEnvironment

_REQUEUE_POLL_SECONDS = 0.5
_QUICK_RUN_SECONDS = 60.0
_MOST_QUICK_REQUEUES = 10  # In a row. Then the script is taken to fail at each start.
_EARLIEST_WARNING_SECONDS = 30.0  # Slurm looks at its jobs' limits about this often.


class _Run:
    """This is one run of the script."""

    def __init__(self, task: int, state: Optional[str]) -> None:
        self.task = task
        self.state = state  # The folder through which the emulated commands reach us.
        self.group: Optional[ProcessGroup] = None
        self.was_warned = False  # Of its time limit.
        self.was_told_to_save = False  # By the same signal, sent by hand.
        self.timers: List[Callable[[], None]] = []

    def has(self, marker: str) -> bool:
        return self.state is not None and os.path.exists(f"{self.state}/{marker}")


class ScriptRuns:
    """This prepares each run of a job's batch script on this node, and decides what its end means."""

    def __init__(self, loop: Loop, send: Callable[[object], None], config: AgentConfig, env: TaskEnvironment) -> None:
        script = script_of(config.job)
        assert script
        if config.task_container:
            raise GpuhopError("a batch script needs an image that has Python 3.6 or later")
        self._loop = loop
        self._send = send
        self._config = config
        self._script = script
        self._directives = config.settings.directives or {}
        self._warning = request.value(self._directives, "signal", values.warning_signal)
        self._allocation = None  # The job's own, if the script can reach it with Slurm's commands.
        if script.has_own_allocation and config.scheduler and not config.settings.image:
            self._allocation = schedulers.load(config.scheduler).allocation(os.environ)
        self._env = ScriptEnvironment(config, script, env)
        self.output = ScriptOutputFiles(loop, send, config, self._allocation)
        self._runs: Dict[int, _Run] = {}  # By slot.
        self._restarts: Dict[int, int] = {}  # By task.
        self._quick_requeues: Dict[int, int] = {}  # By task.

    def prepare(self, slot: Slot, message: messages.RunTask, launch: Launch) -> Launch:
        """Return the launch with the script's command, variables and input."""
        state = None if self._allocation else tempfile.mkdtemp(prefix="gpuhop-")
        self._runs[slot.number] = _Run(message.task, state)
        env = self._env.for_run(slot, message, state, self._restarts.get(message.task, 0))
        launch = launch._replace(argv=[*self._env.interpreter(), *message.argv[1:]], env=env)
        if state:
            self._describe_job(state, slot, launch)
        if self._directives.get("input"):
            path = os.path.join(launch.cwd, file_names.fill(self._directives["input"] or "", env))
            launch = launch._replace(argv=["sh", "-c", 'exec "$@" <"$0"', path, *launch.argv])
        return launch if self._allocation is None else launch._replace(cpus=())

    def started(self, slot: int, group: ProcessGroup) -> None:
        """Begin to watch for the script's requeue, and for the time of its --signal."""
        run = self._runs[slot]
        run.group = group

        def look_for_requeue() -> None:
            if run.has(emulation.REQUEUE):
                group.stop("requeued")
            else:
                self._loop.after(_REQUEUE_POLL_SECONDS, look_for_requeue)

        def warn() -> None:
            self._warn(run)

        run.timers = [look_for_requeue, warn]
        if run.state:
            look_for_requeue()
        limit = self._config.settings.task_time
        if self._warning and limit:
            early = min(limit / 2, _EARLIEST_WARNING_SECONDS)
            self._loop.after(limit - self._warning.seconds if limit > self._warning.seconds else early, warn)

    def send_signal(self, name: Optional[str]) -> None:
        """Send the script a signal, or with None the warning of its --signal."""
        for run in self._runs.values():
            if name is None:
                self._warn(run)
            elif run.group:
                if self._warning and self._warning.name == name:
                    run.was_told_to_save = True
                run.group.signal_leader(signal.Signals[name])

    def terminate_steps(self, was_signalled: bool) -> Set[int]:
        """Have Slurm send TERM to the script's steps, and return their `srun`s, which would answer it with KILL."""
        launchers = {pid for run in self._runs.values() for pid in _launchers(run)} if self._allocation else set()
        if launchers and self._allocation and not was_signalled:
            self._allocation.signal_steps("SIGTERM")
        return launchers

    def ended(self, slot: int, outcome: str, seconds: float) -> str:
        """Clean up after a run, and return its outcome."""
        run = self._runs.pop(slot)
        for timer in run.timers:
            self._loop.cancel(timer)
        if run.has(emulation.REQUEUE) and outcome != "interrupted":
            outcome = self._requeue(run, seconds)
        elif run.was_warned and outcome in ("succeeded", "failed"):
            outcome = "timeout"
        elif run.was_told_to_save and outcome == "succeeded":
            self._send(messages.Notice("the script ended after the signal of its --signal, so it counts as unfinished"))
            outcome = "failed"
        elif run.has(emulation.REFUSED) and outcome == "succeeded":
            outcome = "failed"
        if run.state:
            shutil.rmtree(run.state, ignore_errors=True)
        return outcome

    def _requeue(self, run: _Run, seconds: float) -> str:
        """Count a requeue that the script has asked for, and return "requeued", or "failed" for one too many."""
        is_quick = seconds < _QUICK_RUN_SECONDS and not run.was_warned
        self._quick_requeues[run.task] = self._quick_requeues.get(run.task, 0) + 1 if is_quick else 0
        if self._quick_requeues[run.task] > _MOST_QUICK_REQUEUES:
            how = f"{_MOST_QUICK_REQUEUES} times in a row within a minute of its start"
            self._send(messages.Notice(f"the script has requeued itself {how}, so it is not started again"))
            return "failed"
        self._restarts[run.task] = self._restarts.get(run.task, 0) + 1
        return "requeued"

    def _warn(self, run: _Run) -> None:
        if not (self._warning and run.group):
            return
        number, launchers = signal.Signals[self._warning.name], _launchers(run)
        if self._warning.is_for_script:
            run.group.signal_leader(number)
        elif not launchers:
            return
        elif self._allocation:
            self._allocation.signal_steps(self._warning.name)
        else:
            ranks = [process.pid for process in processes.all_processes().values() if process.parent in launchers]
            processes.send(ranks, number)
        run.was_warned = True

    def _describe_job(self, state: str, slot: Slot, launch: Launch) -> None:
        output, errors = self.output.paths(launch)
        record = {
            "JobId": launch.env["SLURM_JOB_ID"],
            "JobName": self._script.name,
            "JobState": "RUNNING",
            "NodeList": launch.env["SLURMD_NODENAME"],
            "Command": f"{self._config.folder}/{paths.SCRIPT}",
            "WorkDir": launch.cwd,
            "StdErr": errors,
            "StdOut": output,
        }
        variable = next((name for name in (pool.ROCR, pool.HIP) if name in slot.device.variables), pool.CUDA)
        job = emulation.EmulatedJob(variable, "no-requeue" not in self._directives, record)
        files.write_atomically(f"{state}/{emulation.JOB}", files.pack(job._asdict()), sync=False)


def _launchers(run: _Run) -> Set[int]:
    """Return the `srun` processes of a run, whether they are Slurm's or ours."""
    members = run.group.members() if run.group else set()
    return {pid for pid in members if procfs.name(pid) == "srun" or emulation.is_srun(procfs.argv(pid))}
