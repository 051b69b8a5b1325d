"""Start jobs, and follow them."""

import contextlib
import dataclasses
import os
import pathlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

from .. import backends
from ..cli import foreground
from ..cli.commands import run as start
from ..jobs import fetch, leftovers, records, stages
from ..jobs.create import sources
from ..jobs.handle import JobHandle
from ..jobs.logs import last_lines
from ..model import notices, parsers
from ..model.options import Options
from ..model.status import Status as _Status
from ..remote.jobdir import calls, paths
from ..remote.system.errors import GpuhopError, explain
from ..transport import LoginFailed
from ..ui import output, views
from .keywords import AnyResumeOptions, Path, RunOptions, SweepOptions, to_flags


@dataclasses.dataclass(frozen=True)
class Status:
    """What `gpuhop status --json` prints."""

    id: str
    name: str
    target: str
    state: str
    reason: str | None
    exit_code: int | None
    native_id: str | None
    tasks: dict[str, int]
    seconds: float | None
    cost: float | None

    @classmethod
    def _of(cls, status: _Status) -> "Status":
        known = status.to_json()
        return cls(**{field.name: known[field.name] for field in dataclasses.fields(cls)})


class JobFailed(GpuhopError):
    """A job has ended without success. `status` says how."""

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> Any:
        return JobFailed, (str(self), self.status)


class Job:
    """A job that has been submitted. It goes on without this object, and without this process."""

    def __init__(self, id: str) -> None:
        self.id = id

    def __repr__(self) -> str:
        return f"gpuhop.get({self.id!r})"

    def status(self) -> Status:
        """Its state is `unknown` while the target cannot be reached."""
        with opened(self.id) as handle:
            return Status._of(handle.status_or_unknown())

    def logs(self, task: int | None = None) -> str:
        """The output so far. In a sweep each line begins with its task's number, unless `task` picks one."""
        with opened(self.id) as handle:
            from ..cli.commands.logs import copy_logs

            pieces: list[bytes] = []
            copy_logs(handle, task, pieces.append)
            return b"".join(pieces).decode(errors="replace")

    def wait(self, timeout: float | None = None, check: bool = False) -> Status:
        """Until it ends, and its kept files are home.

        Raises TimeoutError after `timeout` seconds, and with `check`, JobFailed where `gpuhop wait` would fail.
        """
        until = time.monotonic() + (float("inf") if timeout is None else timeout)
        with opened(self.id) as handle:
            view = views.View(handle, write_setup=lambda data: None)
            for status in handle.watch(view.on_event, view.update):
                if status.needs_submit:
                    handle.advance()
                if not status.has_ended and time.monotonic() >= until:
                    break
            else:
                has_files = foreground.bring_home(handle, status)
                if check and status.state != "succeeded":
                    raise failure(handle, status)
                if check and not has_files:
                    raise missing_files(status)
                return Status._of(status)
        raise TimeoutError(f"job {self.id} is still {status.state}")

    def fetch(self, *globs: str, to: Path | None = None) -> pathlib.Path:
        """Bring home the files that match, or with no glob those that it keeps. Returns their folder."""
        with opened(self.id) as handle:
            try:
                patterns = list(map(parsers.pattern, globs)) or None
            except ValueError as error:
                raise GpuhopError(str(error)) from None
            done = fetch.fetch(
                handle.backend, handle.record, patterns, os.fspath(to) if to else None, False, output.warn
            )
            if done.missed or (globs and done.unmatched):
                what = "could not be fetched whole" if done.missed else "matches no file"
                raise GpuhopError(f"{(done.missed or done.unmatched)[0]} {what}")
            return pathlib.Path(done.folder)

    def cancel(self) -> Status:
        """Stop it, and wait until its processes are gone."""
        with opened(self.id) as handle:
            return Status._of(handle.cancel())

    def resume(self, **options: Unpack[AnyResumeOptions]) -> "Job":
        """Submit the tasks that did not succeed, and return at once."""
        flags = to_flags("resume", AnyResumeOptions, options)
        with opened(self.id) as handle:
            if planned := handle.plan_resume(flags, (), False, output.warn):
                start.confirm(planned, flags)
                handle.resume(planned, False, output.say)
        return self

    def results(self, *, ordered: bool = True, return_exceptions: bool = False) -> Iterator[Any]:
        """The results of a `map`, as `map` yields them. Leaving this loop early cancels nothing."""
        from .mapping import follow

        return follow(self, ordered, return_exceptions, progress=True)


def run(command: Sequence[Path] | None = None, /, **options: Unpack[RunOptions]) -> Job:
    """Submit one command, a list of words, as `gpuhop run -d` does."""
    return submit("run", options, {**to_flags("run", RunOptions, options), **_command(command)})


def sweep(command: Sequence[Path] | None = None, /, **options: Unpack[SweepOptions]) -> Job:
    """Submit the lines of `file`, or `command` for each set of `param` or `table`, as `gpuhop sweep -d` does."""
    return submit("sweep", options, {**to_flags("sweep", SweepOptions, options), **_command(command)})


def get(job: str, /) -> Job:
    """A job by its id, a unique start of that, or its name."""
    with opened(job) as handle:
        return Job(handle.record.id)


def submit(kind: str, keywords: Any, flags: Options, make: sources.Maker | None = None) -> Job:
    if calls.LOADING_VARIABLE in os.environ:
        raise GpuhopError('importing the function would start another job. Put that under `if __name__ == "__main__":`')
    with as_a_command():
        leftovers.end_all()
        draft = start.draft_and_confirm(kind, keywords.get("job"), {**flags, "dry-run": False}, make)
        handle = draft.handle
        try:
            start.submit_and_announce(draft)
            # As with -d: a check that only a pod can make is still one that comes first.
            for status in handle.watch(lambda event: None, lambda status: None) if "check" in draft.job.stages else ():
                if status.needs_submit:
                    handle.advance()
                    break
        except KeyboardInterrupt:
            if records.exists(handle.record):
                handle.stop()
            raise
    return Job(draft.job.id)


def failure(handle: JobHandle, status: _Status) -> JobFailed:
    from ..ui import summary

    if status.stage == stages.PYTHON and status.exit_code:  # Resuming would not help.
        stage = handle.stages[status.stage]
        said = last_lines(stage.folder, paths.task_log(0, 0), 3)
        return JobFailed(
            "\n".join([f"job {handle.record.id} was refused before it took a GPU:", *said]), Status._of(status)
        )
    return JobFailed(summary.ending(handle, status, with_stage_log=True), Status._of(status))


def missing_files(status: _Status) -> JobFailed:
    job_id = status.record.id
    message = f"job {job_id} succeeded, but its kept files were not all fetched. To try again: gpuhop fetch {job_id}"
    return JobFailed(message, Status._of(status))


@contextlib.contextmanager
def opened(job: str) -> Iterator[JobHandle]:
    with as_a_command():
        yield JobHandle(records.find(job))


@contextlib.contextmanager
def as_a_command() -> Iterator[None]:
    if output.say not in notices.listeners:
        notices.listeners.append(output.say)
    try:
        yield
    except LoginFailed:
        backends.forget()  # The next call is the user's own decision to try again.
        raise
    except OSError as error:
        raise GpuhopError(explain(error)) from error


def _command(command: Sequence[Path] | None) -> dict[str, list[str]]:
    if isinstance(command, str | bytes):
        raise TypeError('the command is a list of words. For a shell, write ["bash", "-c", "..."]')
    words = [os.fsdecode(word) if isinstance(word, os.PathLike | bytes) else str(word) for word in command or ()]
    return {"command": words} if words else {}
