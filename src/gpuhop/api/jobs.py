"""`run`, `sweep`, `sbatch` and `get` return a `Job`, through which Python follows and controls it."""

import html
import operator
import os
import pathlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack

from ..jobs import fetch, leftovers, query, records, stages
from ..jobs.cancel import cancel_tasks
from ..jobs.create import sources
from ..jobs.create.draft import create_draft
from ..jobs.create.resume import plan_resume, submit_resume
from ..jobs.extend import extend
from ..jobs.remove import Removal, remove
from ..jobs.submit import submit
from ..model import parsers
from ..model.options import Options
from ..remote.jobdir import calls
from ..remote.system import formatting
from ..remote.system.errors import GpuhopError
from ..ui import output, views
from ..ui.confirm import confirm_plan
from .context import as_a_command, open_job
from .diagnosis import Diagnosis
from .keywords import AnyResumeOptions, ExtendOptions, Path, RunOptions, SbatchOptions, Several, SweepOptions, to_flags
from .report import Report, table_row
from .status import JobFailed as JobFailed  # Pickles of the first release look for it here.
from .status import Status, error_of


class Job:
    """A `Job` refers to a submitted job, which keeps running without this object and without this process.

    It has an `id`. In a notebook it shows its present status.
    """

    def __init__(self, id: str) -> None:
        self.id = id

    def __repr__(self) -> str:
        return f"gpuhop.get({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def _repr_html_(self) -> str:
        """Return the job's present status as a table, for a notebook."""
        try:
            with open_job(self.id) as handle:
                status = handle.status_or_unknown()
        except GpuhopError as error:
            return f"<p>{html.escape(str(error))}</p>"
        rows = {
            "job": f"{self.id} ({status.record.name}) on {status.record.target.name}",
            "state": ": ".join(filter(None, [status.state, status.reason])),
            "tasks": status.tasks.describe() if status.record.kind == "sweep" else None,
            "time": None if status.seconds is None else formatting.duration(status.seconds),
            "cost": None if status.cost is None else formatting.money(status.cost),
        }
        return f"<table>{''.join(table_row('td', [name, value]) for name, value in rows.items() if value)}</table>"

    def status(self) -> Status:
        """Return the job's status. Its state is `unknown` while the target cannot be reached."""
        with open_job(self.id) as handle:
            return Status._of(handle.status_or_unknown())

    def logs(self, task: int | None = None) -> str:
        """Return the output so far. In a sweep each line begins with its task's number, unless `task` picks one."""
        with open_job(self.id) as handle:
            from ..jobs.job_logs import copy_logs

            chunks: list[bytes] = []
            copy_logs(handle, task, chunks.append)
            return b"".join(chunks).decode(errors="replace")

    def wait(self, timeout: float | None = None, check: bool = False) -> Status:
        """Wait until the job has ended and its kept files are downloaded, and return its status.

        Raise TimeoutError after `timeout` seconds. With `check`, raise JobFailed where `gpuhop wait` would fail.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with open_job(self.id) as handle:
            for status in handle.follow(views.View(handle, write_setup=lambda data: None)):
                if not status.has_ended and time.monotonic() >= deadline:
                    break
            else:
                finished = handle.finish(status)
                if check and (error := error_of(handle, finished)):
                    raise error
                return Status._of(status)
        raise TimeoutError(f"job {self.id} is still {status.state}")

    def fetch(self, *globs: str, to: Path | None = None) -> pathlib.Path:
        """Download the files that match, or with no glob the job's kept files, and return their folder."""
        with open_job(self.id) as handle:
            try:
                patterns = list(map(parsers.pattern, globs)) or None
            except ValueError as error:
                raise GpuhopError(str(error)) from None
            fetched = fetch.fetch(
                handle.store, handle.record, patterns, os.fspath(to) if to else None, is_automatic=False
            )
            if fetched.missed or (globs and fetched.unmatched):
                what = "could not be downloaded whole" if fetched.missed else "matches no file"
                raise GpuhopError(f"{(fetched.missed or fetched.unmatched)[0]} {what}")
            return pathlib.Path(fetched.folder)

    def cancel(self, *, task: int | Sequence[int] | None = None) -> Status:
        """Stop the job, or only those tasks of a sweep. Wait until the processes are gone, and return its status."""
        with open_job(self.id) as handle:
            if task is None:
                return Status._of(handle.cancel())
            tasks = task if isinstance(task, Iterable) else [task]
            return Status._of(cancel_tasks(handle, list(map(operator.index, tasks))))  # They may be NumPy's.

    def extend(self, **options: Unpack[ExtendOptions]) -> "Job":
        """Add tasks to a sweep, skipping those that it has, as `gpuhop extend -d` does."""
        flags = to_flags("extend", ExtendOptions, options)
        with open_job(self.id) as handle:
            extend(handle, flags, confirm_plan, output.warn)
        return self

    def resume(self, **options: Unpack[AnyResumeOptions]) -> "Job":
        """Submit the tasks that did not succeed, and return at once."""
        flags = to_flags("resume", AnyResumeOptions, options)
        with open_job(self.id) as handle:
            if planned := plan_resume(handle, flags, (), False, output.warn):
                confirm_plan(planned, flags.get("yes", False))
                submit_resume(handle, planned, flags, force=False)
        return self

    def why(self, task: int | None = None) -> Diagnosis:
        """Return the first cause of the job's failure, or of one task's, as `gpuhop why` does."""
        from ..features.why.job import as_json

        with open_job(self.id) as handle:
            if task is not None:
                handle.check_task(task)
            return Diagnosis._of(as_json(handle, handle.status_or_unknown(), task))

    def report(
        self,
        *,
        sort: Several = (),
        over: Several = (),
        metric: Several = (),
        pattern: Several = (),
        whole_logs: bool = False,
    ) -> Report:
        """Return a row for each task, with its parameters and metrics. The keywords are those of `gpuhop report`."""
        from ..features.report import report

        with open_job(self.id) as handle:
            try:
                patterns = list(map(parsers.metric_pattern, _several(pattern)))
            except ValueError as error:
                raise GpuhopError(f"pattern: {error}") from None
            request = report.Request(_several(sort), _several(metric), _several(over), patterns, whole_logs)
            return Report._of(report.Report([handle.record], request, lambda text: output.warn(output.plain(text))))

    def remove(self, *, yes: bool = False, force: bool = False) -> None:
        """Delete the folder and the record of a job that has ended. `force` is as for `gpuhop rm`.

        Raise GpuhopError if it still runs or, without `yes`, has outputs that were never downloaded.
        """
        from ..features.attach import ssh_hosts

        def refuse(with_outputs: object) -> bool:
            raise GpuhopError(
                f"job {self.id} has outputs that were never downloaded. To delete them too, pass yes=True"
            )

        with open_job(self.id) as handle:
            (status,) = query.statuses([handle.record])
            (removal,) = remove([status], force, None if yes else refuse)
            if removal not in (Removal.REMOVED, Removal.FORGOTTEN):
                raise GpuhopError(f"job {self.id} was not removed. It is {status.state}")
            ssh_hosts.drop_removed_jobs()

    def results(self, *, ordered: bool = True, return_exceptions: bool = False) -> Iterator[Any]:
        """Yield the results of a `map` or an `Executor`, as `map` does. Leaving this loop cancels nothing."""
        from .results import follow_results

        return follow_results(self.id, ordered, return_exceptions, progress=True)


def run(command: Sequence[Path] | None = None, /, **options: Unpack[RunOptions]) -> Job:
    """Submit one command, a list of words, as `gpuhop run -d` does, and return its `Job`."""
    return start_job("run", options, {**to_flags("run", RunOptions, options), **_command(command)})


def sweep(command: Sequence[Path] | None = None, /, **options: Unpack[SweepOptions]) -> Job:
    """Submit the lines of `file`, or `command` for each set of `param` or `table`, as `gpuhop sweep -d` does."""
    return start_job("sweep", options, {**to_flags("sweep", SweepOptions, options), **_command(command)})


def sbatch(script: Path, /, *arguments: Path | Sequence[Path], **options: Unpack[SbatchOptions]) -> Job:
    """Submit a Slurm batch script, as `gpuhop sbatch -d` does. Its arguments follow it, one by one or as a list."""
    words: list[Any] = [script]
    for argument in arguments:
        words += argument if isinstance(argument, list | tuple) else [argument]
    return start_job("sbatch", options, {**to_flags("sbatch", SbatchOptions, options), **_command(words)})


def get(job: str, /) -> Job:
    """Return the job with this id, unique id prefix or name."""
    if not isinstance(job, str):
        raise TypeError(f"get() takes a job's id or name as text, not {job!r}")
    with open_job(job) as handle:
        return Job(handle.record.id)


def list_jobs() -> list[Job]:
    """Return the jobs that this machine knows of, newest first. No target is asked."""
    with as_a_command():
        return [Job(record.id) for record in records.newest_first(output.warn)]


def start_job(kind: str, keywords: Any, flags: Options, make_source: sources.Maker | None = None) -> Job:
    """Submit a job. `keywords` are the caller's own, and `flags` are those parsed. `make_source` is for a map."""
    if calls.LOADING_VARIABLE in os.environ:
        raise GpuhopError('importing the function would start another job. Put that under `if __name__ == "__main__":`')
    with as_a_command():
        leftovers.end_all()
        draft = create_draft(
            kind, keywords.get("job"), {**flags, "dry-run": False}, output.warn, make_source=make_source
        )
        handle = draft.handle
        try:
            submit(draft, confirm_plan)
            if awaited := stages.awaited(handle.record):  # As with -d.
                for status in handle.follow():
                    if status.has_passed(awaited):
                        break
        except KeyboardInterrupt:
            if records.exists(handle.record):
                handle.request_cancel()
            raise
    return Job(draft.job.id)


def _several(value: Several) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _command(command: Sequence[Path] | None) -> dict[str, list[str]]:
    """Return the command as a flag, or no flags if it is empty."""
    if isinstance(command, str | bytes):
        raise TypeError('the command is a list of words. For a shell, write ["bash", "-c", "..."]')
    argv = [os.fsdecode(word) if isinstance(word, os.PathLike | bytes) else str(word) for word in command or ()]
    return {"command": argv} if argv else {}
