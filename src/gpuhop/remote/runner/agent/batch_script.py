"""This module gives a batch script what `sbatch` would: its interpreter, variables, output files and signals."""

import contextlib
import os
import pwd
import re
import shutil
import signal
import tempfile
from typing import Callable, Dict, List, Optional, Set

from ... import schedulers
from ...batch_script import emulation, file_names, request, values
from ...gpus import pool
from ...jobdir import paths, script_output
from ...jobdir.batch_script import script_of
from ...stopping import procfs
from ...system import files, processes
from ...system.errors import GpuhopError, explain
from ...system.loop import Loop
from ...system.spawn import Environment, Launch
from .. import messages
from ..messages import AgentConfig
from . import frameworks
from .devices import Slot
from .log_pipe import LogPipe, SplitLogPipe
from .process_group import ProcessGroup
from .task_env import TaskEnvironment

_REQUEUE_POLL_SECONDS = 0.5
_EARLIEST_WARNING_SECONDS = 30.0  # Slurm looks at its jobs' limits about this often.
_LOGIN_SHELL = re.compile(r"(/usr/bin/env\s+(-S\s*)?)?\S*\b(ba|da|z|k)?sh\s+(-[a-z]*l[a-z]*|--login)")


class _Run:
    """This is one run of the script."""

    def __init__(self, task: int, state: Optional[str]) -> None:
        self.task = task
        self.state = state  # The folder through which the emulated commands reach us.
        self.group: Optional[ProcessGroup] = None
        self.was_warned = False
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
        self._env = env
        self._script = script
        self._directives = config.settings.directives or {}
        self._warning = request.value(self._directives, "signal", values.warning_signal)
        self._allocation = None  # The job's own, if the script can reach it with Slurm's commands.
        if script.has_own_allocation and config.scheduler and not config.settings.image:
            self._allocation = schedulers.load(config.scheduler).allocation(os.environ)
        self._node = ""
        self._commands = ""
        self._runs: Dict[int, _Run] = {}  # By slot.
        self._restarts: Dict[int, int] = {}  # By task.

    def prepare(self, slot: Slot, message: messages.RunTask, launch: Launch) -> Launch:
        """Return the launch with the script's command, variables and input."""
        env = self._env.without_defaults(message.task, message.env, message.parameters)
        run = self._runs[slot.number] = _Run(message.task, None if self._allocation else tempfile.mkdtemp("", "gpuhop-"))
        if run.state:
            env = self._emulated(env, slot, message, run.state)
        else:
            env = self._with_gpus_from_slurm(env, slot)
        env["SLURM_JOB_NAME"] = self._script.name
        submit_folder = os.path.join(self._config.folder, paths.CODE, self._script.submit_folder)
        env["SLURM_SUBMIT_DIR"] = os.path.normpath(submit_folder)
        env.pop("SLURM_OPEN_MODE", None)  # It is that of the runner's own log.
        if self._directives.get("open-mode"):
            env["SLURM_OPEN_MODE"] = (self._directives["open-mode"] or "")[0].lower()
        launch = launch._replace(argv=[*self._interpreter(), *message.argv[1:]], env=env)
        if run.state:
            self._describe_job(run.state, slot, launch)
        if self._directives.get("input"):
            path = os.path.join(launch.cwd, file_names.fill(self._directives["input"] or "", env))
            launch = launch._replace(argv=["sh", "-c", 'exec "$@" <"$0"', path, *launch.argv])
        return launch if self._allocation is None else launch._replace(cpus=())

    def open_log(self, log: str, launch: Launch) -> LogPipe:
        """Return the pipes to the task's log, and to the files of --output and --error."""
        output, errors = self._output_paths(launch)
        path = f"{self._config.folder}/{log}"
        if output == errors:
            return LogPipe(self._loop, path, self._send, copy=self._create(output))
        return SplitLogPipe(self._loop, path, self._send, self._create(output), self._create(errors))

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
                run.was_warned = run.was_warned or bool(self._warning and self._warning.name == name)
                run.group.signal_leader(signal.Signals[name])

    def terminate_steps(self, was_signalled: bool) -> Set[int]:
        """Have Slurm send TERM to the script's steps, and return their `srun`s, which would answer it with KILL."""
        launchers = {pid for run in self._runs.values() for pid in _launchers(run)} if self._allocation else set()
        if launchers and self._allocation and not was_signalled:
            self._allocation.signal_steps("SIGTERM")
        return launchers

    def ended(self, slot: int, outcome: str) -> str:
        """Clean up after a run, and return its outcome."""
        run = self._runs.pop(slot)
        for timer in run.timers:
            self._loop.cancel(timer)
        if run.has(emulation.REQUEUE) and outcome != "interrupted":
            outcome = "requeued"
            self._restarts[run.task] = self._restarts.get(run.task, 0) + 1
        elif run.was_warned and outcome in ("succeeded", "failed"):
            outcome = "timeout"
        elif run.has(emulation.REFUSED) and outcome == "succeeded":
            outcome = "failed"
        if run.state:
            shutil.rmtree(run.state, ignore_errors=True)
        return outcome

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

    def _interpreter(self) -> List[str]:
        """Return the command that runs the script, by its #! line as the kernel reads it."""
        path = f"{self._config.folder}/{paths.SCRIPT}"
        line = os.fsdecode(files.read_bytes(path).partition(b"\n")[0])[2:].strip()
        if self._commands and _LOGIN_SHELL.fullmatch(line):  # The login files may start PATH afresh.
            return [*line.split(None, 1), "-c", 'PATH="$GPUHOP_SLURM_COMMANDS:$PATH"; . "$0"', path]
        return [*line.split(None, 1), path]

    def _with_gpus_from_slurm(self, env: Environment, slot: Slot) -> Environment:
        """Return the environment with the GPUs as Slurm has named them, and not as --setup saw them."""
        names = (pool.CUDA, pool.HIP, pool.ROCR, pool.ORDINAL, "CUDA_DEVICE_ORDER")
        chosen = self._env.chosen()
        env = {name: value for name, value in env.items() if name not in names or name in chosen}
        env.update({name: os.environ[name] for name in names if name in os.environ and name not in chosen})
        return {**env, **slot.device.variables} if slot.device.mps else env

    def _emulated(self, env: Environment, slot: Slot, message: messages.RunTask, state: str) -> Environment:
        """Return the environment with the slot's GPUs, and with Slurm's variables and commands for one machine."""
        if not self._commands:
            self._node = emulation.node_name()
            self._commands = emulation.install_commands(self._config.folder, self._config.start, env)
        own = emulation.variables(self._directives, self._node, [gpu.id for gpu in slot.device.gpus])
        own.update({**slot.device.variables, **message.env, **self._for_shared_machine(slot, env, message.cores)})
        own.update({emulation.STATE_VARIABLE: state, "GPUHOP_SLURM_COMMANDS": self._commands})
        own["PATH"] = f"{self._commands}:{env.get('PATH', os.defpath)}"
        if message.task in self._restarts:
            own["SLURM_RESTART_COUNT"] = str(self._restarts[message.task])
        defaults = {"SLURM_SUBMIT_HOST": self._node, "SLURM_JOB_USER": _user(env), "SLURM_TMPDIR": f"{state}/tmp"}
        defaults.update(dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), self._config.allocation_id))
        for name in ("partition", "account", "qos"):
            if self._directives.get(name):
                defaults[f"SLURM_JOB_{name.upper()}"] = self._directives[name] or ""
        os.mkdir(defaults["SLURM_TMPDIR"])
        if not self._script.has_own_allocation:
            chosen = self._env.chosen()
            env = {n: value for n, value in env.items() if n in chosen or not emulation.OF_ENCLOSING_JOB.match(n)}
        return {**defaults, **env, **own}

    def _for_shared_machine(self, slot: Slot, env: Environment, cpus: Optional[int]) -> Environment:
        """Return the defaults that keep the elements of an array out of each other's way."""
        if self._config.job.kind != "sweep":
            return {}
        port = env.get("MASTER_PORT") or str(slot.port.free_number())
        found = {"MASTER_PORT": port, "PET_MASTER_PORT": port} if "MASTER_PORT" not in env else {}
        threads = cpus or len(slot.cpus)
        if threads and not env.get("OMP_NUM_THREADS"):
            found["OMP_NUM_THREADS"] = str(max(threads // request.of(self._directives).tasks_per_node, 1))
        return {**found, **frameworks.for_shared_gpu(env)} if slot.shares_gpus else found

    def _describe_job(self, state: str, slot: Slot, launch: Launch) -> None:
        output, errors = self._output_paths(launch)
        record = {
            "JobId": launch.env["SLURM_JOB_ID"],
            "JobName": self._script.name,
            "JobState": "RUNNING",
            "NodeList": self._node,
            "Command": f"{self._config.folder}/{paths.SCRIPT}",
            "WorkDir": launch.cwd,
            "StdErr": errors,
            "StdOut": output,
        }
        variable = next((name for name in (pool.ROCR, pool.HIP) if name in slot.device.variables), pool.CUDA)
        job = emulation.EmulatedJob(variable, "no-requeue" not in self._directives, record)
        files.write_atomically(f"{state}/{emulation.JOB}", files.pack(job._asdict()), sync=False)

    def _output_paths(self, launch: Launch) -> List[str]:
        """Return the files for standard output and for standard error."""
        default = "slurm-%A_%a.out" if self._config.job.kind == "sweep" else "slurm-%j.out"
        output = self._directives.get("output") or default
        patterns = [os.devnull if each == "none" else each for each in (output, self._directives.get("error") or output)]
        return [os.path.normpath(os.path.join(launch.cwd, file_names.fill(each, launch.env))) for each in patterns]

    def _create(self, path: str) -> Optional[str]:
        """Create an output file and its folder, and return its path; or None if there is to be no such file."""
        if path.startswith("/dev/") and not path.startswith("/dev/shm/"):
            return None
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab") as file:
                if file.tell() and not self._appends():
                    file.truncate(0)
        except OSError as error:
            self._send(messages.Notice(f"the script's output is only in gpuhop's log: {explain(error, path)}"))
            return None
        script_output.record(self._config.folder, self._config.job, self._config.start, path)
        return path

    def _appends(self) -> bool:
        mode = self._directives.get("open-mode")
        return mode.lower().startswith("a") if mode else bool(self._allocation and self._allocation.appends_output())


def _launchers(run: _Run) -> Set[int]:
    """Return the `srun` processes of a run, whether they are Slurm's or ours."""
    members = run.group.members() if run.group else set()
    return {pid for pid in members if procfs.name(pid) == "srun" or procfs.argv(pid)[4:5] == ["srun"]}


def _user(env: Environment) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return env.get("USER", "")
