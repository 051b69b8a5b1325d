"""A sweep's task that succeeds leaves no empty log or output folder, since quotas count files."""

import contextlib
import os
from typing import Dict, List, NamedTuple

from ...jobdir import paths
from ...system import processes
from ...system.loop import Loop
from .log_pipe import LogPipe

_TASKS_PER_SEARCH = 100


class _Ended(NamedTuple):
    """This is a task that has succeeded."""

    task: int
    log_pipe: LogPipe
    marker_variables: Dict[str, str]


class EmptyFiles:
    """This removes a task's empty files once its last process has gone. One that it left behind may yet write."""

    def __init__(self, loop: Loop, folder: str) -> None:
        self._loop = loop
        self._folder = folder
        self._with_processes: List[_Ended] = []

    def task_succeeded(self, task: int, log_pipe: LogPipe, marker_variables: Dict[str, str]) -> None:
        ended = _Ended(task, log_pipe, marker_variables)
        if self._loop.may_have_orphans():
            self._with_processes.append(ended)
            if len(self._with_processes) % _TASKS_PER_SEARCH == 0:
                self.remove_rest()
        else:
            self._remove(ended)

    def remove_rest(self) -> None:
        """Search all processes, and remove the empty files of the tasks that have none any more."""
        if not self._with_processes:
            return
        of_start = dict(self._with_processes[0].marker_variables)
        del of_start["GPUHOP_TASK"]
        living = processes.with_markers(of_start, processes.all_processes())
        waiting, self._with_processes = self._with_processes, []
        for ended in waiting:
            if processes.with_markers(ended.marker_variables, living):
                self._with_processes.append(ended)
            else:
                self._remove(ended)

    def _remove(self, ended: _Ended) -> None:
        ended.log_pipe.remove_if_empty()
        with contextlib.suppress(OSError):  # It is not empty.
            os.rmdir(f"{self._folder}/{paths.OUT}/{ended.task}")
