"""This module implements `--from`, which starts a job from another job's outputs."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import IO, NamedTuple

from ...backends import kinds
from ...model.log import log
from ...model.options import Options, overlay
from ...model.target import Target
from ...remote.jobdir import paths
from ...remote.jobdir.journal import CANCELLED, PRUNED, SUCCEEDED
from ...remote.jobdir.tasks import Task, TaskList
from ...remote.system import files, formatting
from ...remote.system.errors import GpuhopError
from .. import records
from ..handle import JobHandle
from . import samples, sources

_USES_ITS_NUMBER = re.compile(r"GPUHOP_TASK|LAUNCHER_JID|\{gpuhop\.task\}")


class Inheritance(NamedTuple):
    """An `Inheritance` is what a new job takes over, as the fields of `Job` with the same names."""

    done: list[list[int]]
    matched: list[list[int]] | None


class Parent:
    """A `Parent` is the job that --from names. It must have ended, unless --after names it too."""

    def __init__(self, wanted: str, awaited: Collection[str]) -> None:
        self._handle = JobHandle(records.find(wanted))
        self.id = self._handle.record.id
        self.target = self._handle.record.target
        status = self._handle.status()
        self.is_awaited = self.id in awaited and status.state != "succeeded"  # Then its outputs are copied later.
        if not status.has_ended and not self.is_awaited:
            raise GpuhopError(
                f"--from: job {self.id} is {status.state}, so its outputs may be half written. "
                f"To start when it has succeeded, add --after {self.id}"
            )
        self._env = self._handle.settings(status).env

    def adjust(self, target: Target, options: Options) -> Options:
        """Check that the new job can reach the parent's outputs, and return its options with the parent's layout."""
        is_pod = kinds.of(target).runs_pods or kinds.of(self.target).runs_pods
        if target.settings.get("host") != self.target.settings.get("host") or (
            is_pod and target.name != self.target.name
        ):
            raise GpuhopError(f"--from: the outputs of job {self.id} are on {self.target.name}, not on {target.name}")
        job = self._handle.job
        if "wandb" in job.tasks and not options.keys() & sources.OPTIONS:
            # Its tasks get their parameters through these variables.
            of_wandb = [(name, value) for name, value in self._env.items() if name.startswith("WANDB_")]
            options = overlay({"env": of_wandb}, options)
        if job.snapshot and options.get("in-place"):
            raise GpuhopError(f"--from: job {self.id} ran in a snapshot, so this one must too. Leave out --in-place")
        if not job.snapshot:
            return options
        return {**options, "snapshot": True, "task-dirs": job.task_dirs or options.get("task-dirs", False)}

    def source(self, kind: str, options: Options, warn: Callable[[str], None]) -> sources.Source | None:
        """Return the parent's tasks, or None if the new job has its own or cannot reuse them."""
        job, given = self._handle.job, options.keys() & sources.OPTIONS
        if kind == "sweep" and given == {"command"}:
            return self._with_command(options, warn)
        if kind != job.kind or given or job.tasks.get("is_map") or job.script:
            return None
        source = self._same_tasks()
        sources.check_inherited(source, options, self._env)
        return source

    def _with_command(self, options: Options, warn: Callable[[str], None]) -> sources.Source:
        """Return a task with the new command for each of the parent's, with its parameters. It need not use them."""
        job, tasks, total = self._handle.job, self._handle.tasks, self._handle.record.total
        if job.kind != "sweep" or "lines" in job.tasks or job.tasks.get("is_map") or job.script:
            raise GpuhopError(
                f"--from: job {self.id} is not a sweep over parameters, so the command needs its own -p or --table. "
                f"To run it once: gpuhop run --from {self.id} -- COMMAND"
            )
        if samples.uses_tpe(job.tasks) and any(tasks[number].awaited_sample is not None for number in range(total)):
            raise GpuhopError(
                f"--from: TPE has yet to propose some parameters of job {self.id}. Run this when all its tasks have run"
            )
        names, rows = self._parameter_rows()
        source = sources.from_parameters_of_parent(options, names, rows, total, warn)
        unfinished = total - self._handle.progress.ledger.states[:total].count(SUCCEEDED)
        if unfinished and not self.is_awaited:
            warn(
                f"the command also runs for the {formatting.count(unfinished, 'task')} of job {self.id} that did not "
                "succeed, such as pruned ones, on the outputs that were left"
            )
        return source

    def _same_tasks(self) -> sources.Source:
        job, tasks, total = self._handle.job, self._handle.tasks, self._handle.record.total
        if "lines" not in job.tasks and (total > job.total or samples.uses_tpe(job.tasks)):
            names, rows = self._parameter_rows()  # Its tasks are no longer a plain grid.
            search = {"search": tasks.search} if tasks.search else {}
            return sources.Source({**job.tasks, "columns": names, "axes": [], **search}, total, rows, job.name)
        rows = sources.scratch()
        if "lines" in job.tasks:
            from .task_file import keeping_exit_code

            # An earlier release may have stored a line in a form that hides its exit code.
            stored = (tasks.row(number) for number in range(total))
            rows.writelines(files.dumps(keeping_exit_code(row)) for row in stored)
        else:
            rows.writelines(self._handle.store.chunks(paths.TASKS))
        return sources.Source(job.tasks, total, rows, job.name)

    def _parameter_rows(self) -> tuple[list[str], IO[bytes]]:
        """Return the names of the parent's parameters, and a row of their values for each task."""
        rows, tasks = sources.scratch(), self._handle.tasks
        names = list(tasks.cells(0))
        for number in range(self._handle.record.total):
            cells = {**tasks.cells(number), **tasks[number].parameters}
            rows.write(files.dumps([cells[name] for name in names]))
        return names, rows

    def inheritance(self, source: sources.Source, options: Options, warn: Callable[[str], None]) -> Inheritance:
        """Match the new job's tasks with this one's, by their parameters or the text of their lines."""
        old, new = self._handle.tasks, sources.task_list(source)
        pairs = dict(_match(old, self._handle.record.total, new, source.total))
        if not options.get("unfinished"):
            if options.keys() & sources.OPTIONS == {"command"}:  # Each task has the number of the one that it follows.
                return Inheritance([], None)
            return Inheritance([], self._matched_outputs(pairs, source, warn))
        if self.is_awaited:
            raise GpuhopError(f"--unfinished would find nothing to run once job {self.id} has succeeded")
        if self._handle.job.tasks.get("is_map") or source.tasks.get("is_map"):
            raise GpuhopError(f"--unfinished cannot tell the calls of a `map` apart. Try `gpuhop resume {self.id}`")
        states = self._handle.progress.ledger.states
        done = [task for task in sorted(pairs) if states[pairs[task]] == SUCCEEDED]
        if len(done) == source.total:
            raise GpuhopError(f"--unfinished: every task of this sweep has succeeded in job {self.id}")
        changes = {
            "the command differs from that": source.tasks.get("argv") != self._handle.job.tasks.get("argv"),
            "the variables of -e differ from those": dict(options.get("env", {})) != dict(self._env),
        }
        if not pairs:
            warn(f"--unfinished: no task has the parameters or the line of one of job {self.id}, so all of them run")
        for change in (change for change, has_changed in changes.items() if has_changed and done):
            warn(
                f"{change} of job {self.id}. What succeeded there is carried over: "
                f"{formatting.count(len(done), 'task')}. To run them all, leave out --unfinished"
            )
        if stopped := sum(states[former] in (PRUNED, CANCELLED) for former in pairs.values()):
            warn(
                f"--unfinished also runs the {formatting.count(stopped, 'task')} that job {self.id} pruned or cancelled"
            )
        ranges = [[first, first + count - 1] for first, _, count in _runs({task: task for task in done})]
        return Inheritance(ranges, _runs(pairs))

    def _matched_outputs(
        self, pairs: dict[int, int], source: sources.Source, warn: Callable[[str], None]
    ) -> list[list[int]] | None:
        """Return which parent task's outputs each new task starts from, or None to match them by number.

        With None, other work, such as more epochs or an evaluation, finds the outputs under the same numbers.
        """
        job = self._handle.job
        if job.kind != "sweep" or job.tasks.get("is_map") or source.tasks.get("is_map"):
            return None
        if not pairs:
            warn(f"no task is one of job {self.id}, so each starts from the outputs of the task with its number")
            return None
        if len(pairs) < source.total:
            new = formatting.count(source.total - len(pairs), "task")
            warn(f"job {self.id} has no outputs for {new}, whose parameters or lines it did not have")
        return _runs(pairs)

    def copy_outputs(self, folder: str) -> None:
        """Copy the parent's outputs into the new job's folder, on the target."""
        from ...remote.jobdir import inherit

        if hidden := self._handle.store.call(inherit.copy_outputs, folder):
            log.warning(
                f"job {self.id} rewrote {', '.join(hidden[:5])}, and this job gets your older copy. "
                f"For the newer one, remove yours or, if that job has succeeded, add --after {self.id}"
            )


def _match(old: TaskList, old_total: int, new: TaskList, new_total: int) -> Iterator[tuple[int, int]]:
    """Yield pairs of a new task and an old one. Of tasks that are alike, those with the same number pair first."""
    unpaired: dict[Hashable, list[int]] = defaultdict(list)
    moved: list[tuple[int, Hashable]] = []
    for number in range(max(old_total, new_total)):
        old_key = _identity(old[number], number) if number < old_total else None
        new_key = _identity(new[number], number) if number < new_total else None
        if old_key == new_key:
            yield number, number
            continue
        if old_key is not None:
            unpaired[old_key].append(number)
        if new_key is not None:
            moved.append((number, new_key))
    candidates = {key: iter(numbers) for key, numbers in unpaired.items()}
    for number, key in moved:
        if (former := next(candidates.get(key, iter(())), None)) is not None:
            yield number, former


def _identity(task: Task, number: int) -> Hashable:
    """Return the key by which tasks are matched.

    It includes the task's number if the command reads it, since such a command does other work under another number.
    """
    what = tuple(sorted(task.parameters.items())) if task.line is None else task.line
    return (what, number, task.launcher_id) if _USES_ITS_NUMBER.search(" ".join(task.argv)) else (what,)


def _runs(pairs: dict[int, int]) -> list[list[int]]:
    """Compress the pairs into runs of consecutive ones, each as [first new task, first old task, count]."""
    runs: list[list[int]] = []
    for new, old in sorted(pairs.items()):
        if runs and [new - runs[-1][2], old - runs[-1][2]] == runs[-1][:2]:
            runs[-1][2] += 1
        else:
            runs.append([new, old, 1])
    return runs
