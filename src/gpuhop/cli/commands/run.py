"""`run`, `sweep` and `resume`."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import click

from ...jobs import records
from ...jobs.handle import JobHandle
from ...jobs.submit import PlannedStage
from ...model import parsers
from ...model.options import Options
from ...remote.system import formatting
from ...ui import output
from .. import foreground
from ..arguments import Parsed, complete_from_config, given, job_argument, job_options

if TYPE_CHECKING:
    from ...jobs.create.draft import Draft
    from ...jobs.create.sources import Maker

named_job = click.option(
    "--job", "named", metavar="NAME", help="A named job of gpuhop.toml.", shell_complete=complete_from_config("jobs")
)
_command = click.argument("command", nargs=-1, metavar="-- COMMAND...")
_OPTIONS_FIRST = {"allow_interspersed_args": False}


@click.command(context_settings=_OPTIONS_FIRST)
@named_job
@job_options("run")
@_command
def run(named: str | None, command: tuple[str, ...], **flags: Any) -> None:
    """Run one command on a free GPU, and exit with its exit code.

    The job outlives this terminal. Ctrl-C cancels it.

    \b
    Examples:
      gpuhop run -- python train.py
      gpuhop run --on stat -g 4 -t 3h30m --image /data/me/base.sif --keep '*.pt' -- torchrun train.py
    """
    _start("run", named, command, given(flags))


@click.command(context_settings=_OPTIONS_FIRST)
@named_job
@job_options("sweep")
@_command
def sweep(named: str | None, command: tuple[str, ...], **flags: Any) -> None:
    """Run the lines of a file, or a command for each set of parameters, keeping every GPU busy.

    Exits with 1 if any task did not succeed.

    \b
    Examples:
      gpuhop sweep -f commands.txt
      gpuhop sweep -p lr=1e-4,3e-4 -p seed=0..3 -- python train.py --lr {lr} --seed {seed}
      gpuhop sweep --table runs.csv --per-gpu 4 --mps -- python train.py --model {model}
    """
    _start("sweep", named, command, given(flags))


@click.command()
@job_argument(required=True)
@click.option(
    "--task",
    "tasks",
    metavar="N",
    type=Parsed(parsers.whole_number),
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
    planned = handle.plan_resume(options, tasks, force, output.warn)
    if planned is None:
        output.say(f"job {handle.record.id} has succeeded, so there is nothing to resume")
        foreground.detach(handle, options.get("json", False))
    confirm(planned, options)
    output.say(f"resuming job {handle.record.id} ({handle.record.name})")
    if planned[-1].plan.submission.settings.is_shell:
        output.say(f"to enter it: gpuhop shell {handle.record.id}")
        options["detach"] = True
    submit_and_attend(handle, options, lambda: handle.resume(planned, force, output.say))


def _start(kind: str, named: str | None, command: tuple[str, ...], flags: dict[str, Any]) -> None:
    draft = draft_and_confirm(kind, named, {**flags, "command": list(command)} if command else flags)
    submit_and_attend(draft.handle, draft.options, lambda: submit_and_announce(draft))


def draft_and_confirm(kind: str, named: str | None, flags: Options, make: "Maker | None" = None) -> "Draft":
    """A dry run ends here."""
    from ...jobs.create import draft as submit

    draft = submit.prepare(kind, named, flags, output.warn, make=make)
    if draft.options.get("dry-run"):
        from ...ui import dry_run

        dry_run.show(draft)
        sys.exit(0)
    confirm(draft.planned, draft.options)
    return draft


def submit_and_announce(draft: "Draft") -> None:
    from ...jobs.create import draft as submit

    submit.submit(draft, output.say)
    job, target = draft.job, draft.handle.record.target
    where = "" if target.kind == "local" else f" on {target.name}"
    detail = f": {formatting.count(job.total, 'task')}; {draft.plan.description}" if job.kind == "sweep" else ""
    output.say(f"job {job.id} ({job.name}){where}{detail}")


def confirm(planned: list[PlannedStage], options: Options) -> None:
    if planned[-1].plan.rate:
        from ...ui import confirm as bill

        bill.confirm(planned, options.get("yes", False))


def submit_or_give_up(handle: JobHandle, as_json: bool, submit: Callable[[], None]) -> None:
    try:
        submit()
    except KeyboardInterrupt:
        if not records.exists(handle.record):
            raise
        foreground.interrupted(handle, as_json)


def submit_and_attend(handle: JobHandle, options: Options, submit: Callable[[], None]) -> NoReturn:
    as_json, detaches = options.get("json", False), options.get("detach", False)
    serves = any(map(options.get, ("port", "tensorboard", "jupyter")))
    submit_or_give_up(handle, as_json, submit)
    if detaches and serves:
        output.say(f"to bring its ports here: gpuhop forward {handle.record.id}")
    if detaches and "check" not in handle.record.stages:
        foreground.detach(handle, as_json)
    if serves and not detaches:
        from ...features.attach.connection import AttachConnection
        from . import forward

        opened = forward.asked_for(AttachConnection(handle), options, owns_stdout=False)
        foreground.follow(handle, as_json, is_owner=True, tend=opened.tend)
    foreground.follow(handle, as_json, is_owner=True, only_past_checks=detaches)
