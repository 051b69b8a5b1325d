"""This module builds the environment of a node's setup and tasks."""

import contextlib
import os
import re
from typing import Mapping, Optional, Sequence

from ...jobdir import paths, payloads, placeholders
from ...jobdir.batch_script import script_of
from ...jobdir.tasks import fill
from ...system.commands import which
from ...system.rendezvous import RANK_VARIABLES, chosen_by_user, rendezvous
from ...system.spawn import Environment
from ..messages import AgentConfig
from ..orphans import START_VARIABLE, owner_name
from . import frameworks
from .devices import Slot
from .frameworks import Command

# What a batch script with --export=NONE still gets.
_OF_A_LOGIN = re.compile(r"(HOME|USER|LOGNAME|SHELL|PATH|LANG|TZ|TMPDIR|PYTHONUNBUFFERED)$|LC_|GPUHOP_|SLURM_")


class TaskEnvironment:
    """This holds the variables that all of a node's tasks share, in `shared`, and adds those of each task."""

    def __init__(self, config: AgentConfig, workdir: str) -> None:
        self._config = config
        self._settings = config.settings
        self._workdir = workdir
        of_job = {placeholders.JOB: config.job.id}
        of_run = placeholders.values(config.folder, config.job.id, 0, {})
        values = of_run if config.job.kind == "run" else of_job
        given = dict(zip(self._settings.env, fill(list(self._settings.env.values()), values)))
        self._chosen = given  # What the user has set, by -e or in a setup command.
        self._user_rendezvous = chosen_by_user(given)
        # These differ from task to task, so setup does not see them.
        self._templates = {name: value for name, value in given.items() if placeholders.is_for_each_task(value)}
        shared = {**self._inherited(), **config.env, **given, **self._fixed()}
        self.shared = {name: value for name, value in shared.items() if name not in self._templates}

    def adopt(self, env: Environment) -> None:
        """Go on with the environment that the setup commands have left."""
        self._chosen.update({name: value for name, value in env.items() if self.shared.get(name) != value})
        self._templates = {name: value for name, value in self._templates.items() if name not in env}
        self._user_rendezvous = chosen_by_user(self._chosen)
        self.shared = {**env, **self._fixed()}
        programs = f"{env['GPUHOP_PYTHON_ENV']}/bin" if "GPUHOP_PYTHON_ENV" in env else None
        if programs and which("python", env.get("PATH", "")) != f"{programs}/python":  # A module may bring its own.
            self.shared["PATH"] = f"{programs}:{env.get('PATH', '')}"

    def chosen(self) -> Environment:
        """Return the variables that the user has set, by -e or in a setup command."""
        return {name: self.shared[name] for name in self._chosen if name in self.shared}

    def for_node(self) -> Environment:
        """Return the shared variables, and those that make Python import the project from its snapshot."""
        job = self._config.job
        if not job.project:
            return self.shared
        snapshot = f"{self._config.folder}/{paths.CODE}"
        packages = [f"{name}={folder}" for name, folder in job.project["packages"].items()]
        return {
            **self.shared,
            "PYTHONPATH": payloads.with_startup_hook(self._config.folder, self.shared),
            payloads.SNAPSHOT_VARIABLE: "\n".join([snapshot, job.project["root"], *packages]),
        }

    def for_task(
        self,
        slot: Slot,
        task: int,
        command: Command,
        given: Mapping[str, str],
        cores: Optional[int] = None,
        parameters: Mapping[str, str] = {},
    ) -> Environment:
        """Create a task's output folder, and return the task's whole environment. `given` is from the coordinator."""
        of_slot = self._for_slot(slot, command, cores)
        env = self.without_defaults(task, {**of_slot, **given, **self._user_rendezvous}, parameters)
        self._add_defaults(env, frameworks.defaults(command, env, len(slot.device.gpus)))
        if not slot.device.mps:  # An MPS daemon numbers its GPUs afresh, so a number could mean another card.
            env.update(frameworks.numbered_gpus(command, env, slot.device.gpus))
        return env

    def without_defaults(self, task: int, given: Mapping[str, str], parameters: Mapping[str, str]) -> Environment:
        """Create a task's output folder, and return its environment with nothing added for frameworks."""
        return {**self.for_node(), **self.own_variables(task, given, parameters)}

    def own_variables(self, task: int, given: Mapping[str, str], parameters: Mapping[str, str]) -> Environment:
        """Create a task's output folder, and return the variables that differ from task to task."""
        out = f"{self._config.folder}/{paths.OUT}/{task}"
        with contextlib.suppress(FileExistsError):
            os.mkdir(out)
        env = {**given, "GPUHOP_OUT": out}
        if self._settings.debug:
            env.update(_for_debugging(self._settings.debug, out))
        if self._templates:
            values = placeholders.values(self._config.folder, self._config.job.id, task, parameters)
            env.update(zip(self._templates, fill(list(self._templates.values()), values)))
        return env

    def for_rank(self, slot: Slot, command: Command, given: Mapping[str, str], rank: int, size: int) -> Environment:
        """Return the whole environment of a rank."""
        env = self.for_task(slot, 0, command, given)
        self._add_defaults(env, {"PL_TRAINER_NUM_NODES": str(size)})
        env.update(frameworks.for_rank(rank, size, self._config.job.id), GPUHOP_SLOT=str(rank))
        return env

    def _add_defaults(self, env: Environment, defaults: Environment) -> None:
        """Add the variables that nobody has set. The job's name at Slurm is set, but not by the user."""
        for name, value in defaults.items():
            if name not in self._chosen and (name == "SLURM_JOB_NAME" or name not in self.shared):
                env[name] = value

    def _for_slot(self, slot: Slot, command: Command, cores: Optional[int]) -> Environment:
        """Return a slot's variables for its GPUs, for a rendezvous on this node, and for the number of threads."""
        gpus = len(slot.device.gpus)
        variables = {
            **rendezvous("127.0.0.1", str(slot.port.free_number()), nodes=1, node=0),
            "PET_NPROC_PER_NODE": str(gpus or 1),
            **slot.device.variables,
        }
        threads = cores or len(slot.cpus)
        if threads and not self.shared.get("OMP_NUM_THREADS"):
            variables["OMP_NUM_THREADS"] = str(max(threads // frameworks.workers(command, gpus), 1))
        if slot.shares_gpus:
            variables.update(frameworks.for_shared_gpu(self.shared))
        return variables

    def _inherited(self) -> Environment:
        env = {"PYTHONUNBUFFERED": "1"}  # Python holds back what it prints to a file, and the log should be live.
        if self._config.task_container is None:
            env.update(os.environ)
        if self._settings.image:
            # Hides the host's ~/.local, and gives pip a place to write in an image that is read-only.
            env["PYTHONUSERBASE"] = f"{self._config.folder}/python-user/{self._config.node}"
            if "PATH" in env:
                env["PATH"] = f"{env['PYTHONUSERBASE']}/bin:{env['PATH']}"
        script = script_of(self._config.job)
        if script and script.clears_environment:
            from ...batch_script import values

            export = values.export((self._settings.directives or {}).get("export") or "")
            kept = [*export.inherited, *self._settings.secrets]
            env = {name: value for name, value in env.items() if name in kept or _OF_A_LOGIN.match(name)}
        of_enclosing_job = ("GPUHOP_TASK", "GPUHOP_COMMIT", "GPUHOP_PYTHON_ENV", payloads.SNAPSHOT_VARIABLE)
        for name in of_enclosing_job + (RANK_VARIABLES if self._config.node_name else ()):
            env.pop(name, None)
        return env

    def _fixed(self) -> Environment:
        """Return the variables that neither --env nor setup may change."""
        job = self._config.job
        # With no SHLVL, a bash that descends from sshd reads ~/.bashrc.
        fixed = {"SHLVL": "1", "PWD": self._workdir, "GPUHOP_JOB": job.id}
        fixed[START_VARIABLE] = owner_name(job.id, self._config.start)
        if job.source and job.source["commit"].isalnum():  # Before the first commit, git says "(initial)".
            fixed["GPUHOP_COMMIT"] = job.source["commit"] + ("-dirty" if job.source["has_edits"] else "")
        return fixed


def _for_debugging(libraries: Sequence[str], folder: str) -> Environment:
    """Return the variables that make these libraries log into the folder.

    Each library puts the process's id, and NCCL the host's name, in place of the percent signs.
    """
    known = {
        "cudnn": {
            "CUDNN_LOGDEST_DBG": f"{folder}/cudnn.%i.log",
            "CUDNN_LOGLEVEL_DBG": "3",
            **dict.fromkeys(("CUDNN_LOGINFO_DBG", "CUDNN_LOGWARN_DBG", "CUDNN_LOGERR_DBG"), "1"),  # Before cuDNN 9.
        },
        "nccl": {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{folder}/nccl.%h.%p.log"},
        "cuda": {"CUDA_LAUNCH_BLOCKING": "1", "TORCH_SHOW_CPP_STACKTRACES": "1", "CUDA_LOG_FILE": f"{folder}/cuda.log"},
    }
    return {name: value for library in libraries for name, value in known.get(library, {}).items()}
