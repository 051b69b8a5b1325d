"""This module gives a batch script the variables and the interpreter that `sbatch` would."""

import contextlib
import os
import pwd
import re
from typing import List, Optional

from ...batch_script import directives, emulation, request
from ...gpus import pool
from ...jobdir import paths
from ...jobdir.batch_script import BatchScript
from ...system import files
from ...system.spawn import Environment
from .. import messages
from ..messages import AgentConfig
from . import frameworks
from .devices import Slot
from .task_env import TaskEnvironment

_LOGIN_SHELL = re.compile(r"(/usr/bin/env\s+(-S\s*)?)?\S*\b(ba|da|z|k)?sh\s+(-[a-z]*l[a-z]*|--login)")


class ScriptEnvironment:
    """This builds the environment of each run of a job's script on this node."""

    def __init__(self, config: AgentConfig, script: BatchScript, env: TaskEnvironment) -> None:
        self._config = config
        self._script = script
        self._env = env
        self._directives = config.settings.directives or {}
        self._node = ""
        self._commands = ""  # The folder of the emulated commands, once they are installed.

    def for_run(self, slot: Slot, message: messages.RunTask, state: Optional[str], restarts: int) -> Environment:
        """Return a run's whole environment. `state` is the run's folder, if Slurm is emulated."""
        env = self._env.without_defaults(message.task, message.env, message.parameters)
        env = self._emulated(env, slot, message, state) if state else self._with_gpus_from_slurm(env, slot)
        if restarts:
            env["SLURM_RESTART_COUNT"] = str(restarts)
        env["SLURM_JOB_NAME"] = self._script.name
        submit_folder = os.path.join(self._config.folder, paths.CODE, self._script.submit_folder)
        env["SLURM_SUBMIT_DIR"] = os.path.normpath(submit_folder)
        env.pop("SLURM_OPEN_MODE", None)  # It is that of the runner's own log.
        if self._directives.get("open-mode"):
            env["SLURM_OPEN_MODE"] = (self._directives["open-mode"] or "")[0].lower()
        return env

    def interpreter(self) -> List[str]:
        """Return the command that runs the script, by its #! line as the kernel reads it."""
        path = f"{self._config.folder}/{paths.SCRIPT}"
        words = directives.interpreter(files.read_bytes(path))
        if self._commands and _LOGIN_SHELL.fullmatch(" ".join(words)):  # The login files may start PATH afresh.
            return [*words, "-c", 'PATH="$GPUHOP_SLURM_COMMANDS:$PATH"; . "$0"', path]
        return [*words, path]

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


def _user(env: Environment) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return env.get("USER", "")
