"""The proposer runs the helper in which Optuna's TPE proposes samples."""

import signal
from typing import Callable

from ...jobdir import paths, payloads, starts
from ...python_env import sampler
from ...system import formatting, processes
from ...system.causes import Cause
from ...system.files import Json
from ...system.link import start_linked
from ...system.loop import Loop
from ...system.spawn import Launch
from .. import messages
from ..messages import AgentConfig


class Proposer:
    """A proposer passes each request to the helper, and sends the helper's answer to the coordinator."""

    def __init__(self, loop: Loop, config: AgentConfig, launch: Launch, send: Callable[[object], None]) -> None:
        """Start the helper. `launch` has the environment that the job's setup has left."""
        self._send = send
        self._log = f"{config.folder}/{paths.sampler_log(config.start)}"
        # It runs beside the tasks, and must take neither a GPU nor all the cores.
        env = dict(launch.env, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        argv = [env[sampler.VARIABLE], "-c", payloads.boot(repr(f"{config.folder}/{paths.RUNNER}"), "tpe")]
        with open(self._log, "ab") as log:
            # From the root, so that no module of the project hides one that Optuna imports.
            helper = Launch(argv, env, "/", log.fileno())
            self._pid, self._link = start_linked(loop, helper, lambda answer: send(messages.Proposed(answer)))
        loop.on_exit(self._pid, self._exited)

    def ask(self, request: Json) -> None:
        self._link.send(request)

    def close(self) -> None:
        pid, self._pid = self._pid, 0
        if pid:
            processes.send([pid], signal.SIGKILL)

    def _exited(self, code: int) -> None:
        if self._pid:
            self._pid = 0
            detail = starts.log_tail(self._log) or formatting.exit_code(code)
            self._send(messages.Failed(f"Optuna could not propose a task: {detail}", Cause.SAMPLER_FAILED))
