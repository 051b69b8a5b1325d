"""A sweep's task that succeeds leaves no empty log or output folder, since quotas count files."""

import contextlib
import os
from typing import Dict, List, NamedTuple, Optional

from ...jobdir import paths
from ...system import processes
from ...system.loop import Loop
from .log_pipe import LogPipe

_TASKS_PER_SEARCH = 100
_SECONDS_TO_KEEP_A_SPARE = 0.1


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
        self._spare_folders: List[str] = []
        self._usual_mode: Optional[int] = None  # A folder whose task has changed its mode is not used again.

    def reuse_folder_for(self, task: int) -> None:
        """Give a task an empty output folder that another has left, if any. That costs less than rmdir and mkdir."""
        path = self._output_folder(task)
        with contextlib.suppress(OSError):  # Then the task's folder is made as usual.
            if self._usual_mode is None:
                os.mkdir(path)
                self._usual_mode = os.stat(path).st_mode
            elif self._spare_folders and not os.access(path, os.F_OK):
                os.rename(self._spare_folders[-1], path)
                self._spare_folders.pop()

    def task_succeeded(self, task: int, log_pipe: LogPipe, marker_variables: Dict[str, str]) -> None:
        ended = _Ended(task, log_pipe, marker_variables)
        if self._loop.may_have_orphans():
            self._with_processes.append(ended)
            if len(self._with_processes) % _TASKS_PER_SEARCH == 0:
                self._search_processes()
        else:
            self._remove(ended)

    def finish(self) -> None:
        self._search_processes()
        self._remove_spare_folders()

    def _search_processes(self) -> None:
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
        path = self._output_folder(ended.task)
        with contextlib.suppress(OSError):
            if os.lstat(path).st_mode != self._usual_mode:
                os.rmdir(path)
            elif not os.listdir(path):
                self._spare_folders.append(path)
                self._loop.after(_SECONDS_TO_KEEP_A_SPARE, self._remove_spare_folders)

    def _remove_spare_folders(self) -> None:
        while self._spare_folders:
            with contextlib.suppress(OSError):
                os.rmdir(self._spare_folders.pop())

    def _output_folder(self, task: int) -> str:
        return f"{self._folder}/{paths.OUT}/{task}"
