"""`run`, `sweep` and `resume`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import click

from ..client import records, submit
from ..client.job import JobHandle
from ..formats import wording
from ..model import units
from ..model.options import Options
from . import output, views
from .arguments import Parsed, complete_from_config, given, job_argument, job_options

_TASKS_IN_DRY_RUN = 20

_named_job = click.option(
    "--job", metavar="NAME", help="A named job of gpuhop.toml.", shell_complete=complete_from_config("jobs")
)
_command = click.argument("command", nargs=-1, metavar="-- COMMAND...")
_OPTIONS_FIRST = {"allow_interspersed_args": False}


@click.command(context_settings=_OPTIONS_FIRST, short_help="Run one command on a free GPU.")
@_named_job
@job_options("run")
@_command
def run(job: str | None, command: tuple[str, ...], **flags: Any) -> None:
    """Run one command on a free GPU, and exit with its exit code.

    The job outlives this terminal. Ctrl-C cancels it.

    \b
    Examples:
      gpuhop run -- python train.py
      gpuhop run -g 4 -t 3h30m -d -- torchrun train.py
    """
    _start("run", job, command, given(flags))


@click.command(context_settings=_OPTIONS_FIRST, short_help="Run many tasks, one on each GPU at a time.")
@_named_job
@job_options("sweep")
@_command
def sweep(job: str | None, command: tuple[str, ...], **flags: Any) -> None:
    """Run the lines of a file, or a command for each set of parameters, keeping every GPU busy.

    Exits with 1 if any task did not succeed.

    \b
    Examples:
      gpuhop sweep -f commands.txt
      gpuhop sweep -p lr=1e-4,3e-4 -p seed=0..3 -- python train.py --lr {lr} --seed {seed}
      gpuhop sweep --table runs.csv --per-gpu 4 --mps -- python train.py --model {model}
    """
    _start("sweep", job, command, given(flags))


@click.command(short_help="Run the tasks of a job that did not succeed.")
@job_argument(required=True)
@click.option(
    "--task",
    "tasks",
    metavar="N",
    type=Parsed(units.whole_number),
    multiple=True,
    help="Run only this task; repeatable.",
)
@click.option("--force", is_flag=True, help="Vouch that a former start, on a host that cannot be asked, is dead.")
@job_options("resume")
def resume(job: str, tasks: tuple[int, ...], force: bool, **flags: Any) -> None:
    """Run the tasks of JOB that did not succeed, with the same id, folder and code.

    \b
    Examples:
      gpuhop resume train
      gpuhop resume train --task 17 --task-time 2h -e DEBUG=1
    """
    options = given(flags)
    handle = JobHandle(records.find(job))
    if not handle.resume(options, tasks, force, output.warn):
        output.say(f"job {handle.record.id} has succeeded, so there is nothing to resume")
        options["detach"] = True
    with _cancel_on_interrupt(handle, options):
        _attend(handle, options)


def _start(kind: str, named_job: str | None, command: tuple[str, ...], flags: dict[str, Any]) -> None:
    if command:
        flags["command"] = list(command)
    draft = submit.prepare(kind, named_job, flags, output.warn)
    if draft.options.get("dry-run"):
        _show_dry_run(draft)
        return
    with _cancel_on_interrupt(JobHandle(draft.record, draft.backend), draft.options):
        handle = submit.submit(draft)
        detail = f": {wording.count(draft.job.total, 'task')}, {draft.plan.description}" if kind == "sweep" else ""
        output.say(f"job {draft.job.id} ({draft.job.name}){detail}")
        _attend(handle, draft.options)


def _attend(handle: JobHandle, options: Options) -> None:
    as_json = options.get("json", False)
    if not options.get("detach"):
        views.conclude(handle, views.follow(handle, show_output=not as_json), as_json)
    status = views.glance(handle)
    if as_json:
        output.show_json(status.to_json())
    else:
        output.show([handle.record.id])


@contextlib.contextmanager
def _cancel_on_interrupt(handle: JobHandle, options: Options) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        output.say(f"job {handle.record.id} goes on. To stop it: gpuhop cancel {handle.record.id}")
        raise
    except KeyboardInterrupt:
        output.say(f"cancelling job {handle.record.id}")
        views.conclude(handle, handle.cancel(), options.get("json", False))


def _show_dry_run(draft: submit.Draft) -> None:
    job, settings = draft.job, draft.plan.submission.settings
    tasks = submit.first_tasks(draft.source, _TASKS_IN_DRY_RUN)
    facts = {
        "name": job.name,
        "target": draft.record.target.name,
        "plan": draft.plan.description,
        "workdir": job.workdir,
    }
    if draft.options.get("json"):
        extra = {
            "settings": settings._asdict(),
            "total": job.total,
            "commands": [task.argv for task in tasks],
        }
        output.show_json({"dry_run": True, **facts, **extra})
        return
    rows = list(facts.items())
    if draft.snapshot:
        size = units.show_size(draft.snapshot.size)
        files = wording.count(len(draft.snapshot.manifest["files"]), "file")
        rows.append(("snapshot", f"{files}, {size}, from {draft.snapshot.root}"))
    limits = (("time", settings.time), ("task-time", settings.task_time))
    rows += [(name, wording.duration(seconds)) for name, seconds in limits if seconds]
    rows += [("retries", str(settings.retries))] if settings.retries else []
    rows += [("setup", command) for command in settings.setup]
    rows += [("env", f"{name}={value}") for name, value in settings.env.items()]
    rows += [("secret", name) for name in settings.secrets]
    rows.append(("tasks", f"{job.total:,}"))
    output.show(f"{name + ':':<11}{output.one_line(value)}" for name, value in rows)
    output.show(f"{number:>5}  {output.command_line(task)}" for number, task in enumerate(tasks))
    if job.total > len(tasks):
        output.show([f"       and {job.total - len(tasks):,} more"])
