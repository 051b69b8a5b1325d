"""This module writes the files that a batch script's --output and --error name."""

import os
from typing import Callable, List, Optional

from ...batch_script import file_names
from ...jobdir import script_output
from ...schedulers.base import Allocation
from ...system.errors import explain
from ...system.loop import Loop
from ...system.spawn import Launch
from .. import messages
from ..messages import AgentConfig
from .log_pipe import LogPipe, SplitLogPipe


class ScriptOutputFiles:
    """This creates those files for each run, and copies the run's output into them."""

    def __init__(
        self, loop: Loop, send: Callable[[object], None], config: AgentConfig, allocation: Optional[Allocation]
    ) -> None:
        self._loop = loop
        self._send = send
        self._config = config
        self._allocation = allocation
        self._directives = config.settings.directives or {}

    def open_log(self, log: str, launch: Launch) -> LogPipe:
        """Return the pipes to the task's log, and to the files of --output and --error."""
        output, errors = self.paths(launch)
        path = f"{self._config.folder}/{log}"
        if output == errors:
            return LogPipe(self._loop, path, self._send, copy=self._create(output))
        return SplitLogPipe(self._loop, path, self._send, self._create(output), self._create(errors))

    def paths(self, launch: Launch) -> List[str]:
        """Return the files for standard output and for standard error."""
        default = "slurm-%A_%a.out" if self._config.job.kind == "sweep" else "slurm-%j.out"
        output = self._directives.get("output") or default
        patterns = [
            os.devnull if each == "none" else each for each in (output, self._directives.get("error") or output)
        ]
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
