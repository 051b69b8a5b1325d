"""This module defines the commands `run`, `sweep`, `sbatch`, `resume` and `extend`."""

import sys
from typing import TYPE_CHECKING, Any, NoReturn

import click

from ...jobs import records, stages
from ...jobs.handle import JobHandle
from ...model.options import OPTIONS, OTHER_HEADING, Options
from ...ui import output
from ...ui.confirm import confirm_plan
from .. import foreground
from ..arguments import complete_from_config, given_options, job_argument, job_options, tasks_option
from ..help import GroupedCommand, HelpOption

if TYPE_CHECKING:
    from ...jobs.create.draft import Draft

named_job = click.option(
    "--job",
    "named",
    cls=HelpOption,
    heading=OTHER_HEADING,
    metavar="NAME",
    help="Take the options of [jobs.NAME] in gpuhop.toml.",
    shell_complete=complete_from_config("jobs"),
)
_command = click.argument("command", nargs=-1, metavar="-- COMMAND...")
_OPTIONS_FIRST = {"allow_interspersed_args": False}


class _JobCommand(GroupedCommand):
    """This command says how to give a flag of Slurm's own `sbatch`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            from ...remote.batch_script.options import SBATCH

            typed = error.option_name
            name = typed[2:] if typed.startswith("--") else SBATCH.short.get(typed[1:], "")
            if SBATCH.value_of(name) is None or (self.name != "sbatch" and _is_own_flag(typed)):
                raise
            flag = f"--{name}=VALUE" if SBATCH.value_of(name) == "=" else f"--{name}"
            raise click.UsageError(f"{typed} is a flag of Slurm's. Give it as --sbatch={flag}", ctx) from None


def _is_own_flag(typed: str) -> bool:
    """Tell whether another command of gpuhop's has that flag, as `sweep` has -p."""
    return any(typed in (f"--{option.name}", option.short) for option in OPTIONS.values())


@click.command(cls=_JobCommand, context_settings=_OPTIONS_FIRST)
@job_options("run")
@named_job
@_command
def run(named: str | None, command: tuple[str, ...], **flags: Any) -> None:
    """Run one command on a free GPU, and exit with its exit code.

    The job outlives this terminal. Ctrl-C cancels it.

    \b
    Examples:
      gpuhop run -- python train.py
      gpuhop run --on stat -g 4 -t 3h30m --python-env requirements.txt --keep '*.pt' -- torchrun train.py
    """
    _start("run", named, command, given_options(flags))


@click.command(cls=_JobCommand, context_settings=_OPTIONS_FIRST)
@job_options("sweep")
@named_job
@_command
def sweep(named: str | None, command: tuple[str, ...], **flags: Any) -> None:
    """Run a command for each set of parameters, or the lines of a file, keeping every GPU busy.

    Exits with 1 if any task did not succeed.

    \b
    Examples:
      gpuhop sweep -p lr=1e-4,3e-4 -p seed=0..3 -- python train.py --lr {lr} --seed {seed}
      gpuhop sweep -f commands.txt
      gpuhop sweep --table runs.csv --per-gpu auto --mps -- python train.py --model {model}
      gpuhop sweep --samples 64 -p 'lr=loguniform(1e-5,1e-1)' --minimize val_loss --prune asha -- python train.py {lr}
    """
    _start("sweep", named, command, given_options(flags))


@click.command(cls=_JobCommand, context_settings=_OPTIONS_FIRST)
@job_options("sbatch")
@named_job
@click.argument("script", type=click.Path(readable=False))
@click.argument("arguments", nargs=-1, metavar="[ARG]...")
def sbatch(named: str | None, script: str, arguments: tuple[str, ...], **flags: Any) -> None:
    """Run a Slurm batch script as it is, on any target, and exit with its exit code.

    These options, and --sbatch, override its #SBATCH lines, which override the config. An array is a sweep: -t is the
    time for each element, and --jobs or --per-gpu packs the elements into fewer Slurm jobs.

    \b
    Examples:
      gpuhop sbatch --on stat train.sbatch
      gpuhop sbatch --on stat --jobs 1 -g 4 array.sbatch
      gpuhop sbatch --on box --sbatch=--array=0-3 array.sbatch config.yaml
    """
    _start("sbatch", named, (script, *arguments), given_options(flags))


@click.command(cls=GroupedCommand)
@job_argument(required=True)
@tasks_option("Run only this task; repeatable.")
@click.option(
    "--force",
    is_flag=True,
    help="Start even if a job of --after has failed, or the job may still run on a host that cannot be reached.",
)
@job_options("resume")
def resume(job: str, tasks: tuple[int, ...], force: bool, **flags: Any) -> None:
    """Run the tasks of JOB that did not succeed, with the same id, folder and code.

    An option that you leave out stays as the job had it, whatever its default below.

    \b
    Examples:
      gpuhop resume train
      gpuhop resume train --task 17 --task-time 2h -e DEBUG=1
    """
    from ...jobs.create.resume import plan_resume, submit_resume

    options = given_options(flags)
    handle = JobHandle(records.find(job))
    planned = plan_resume(handle, options, tasks, force, output.warn)
    if planned is None:
        has_succeeded = handle.last_status and handle.last_status.state == "succeeded"
        why = "has succeeded" if has_succeeded else "has only cancelled tasks"
        output.say(f"job {handle.record.id} {why}, so there is nothing to resume")
        foreground.detach(handle, options.get("json", False))
    confirm_plan(planned, options.get("yes", False))
    output.say(f"resuming job {handle.record.id} ({handle.record.name})")
    if planned[-1].plan.submission.settings.is_shell:
        output.say(f"to attach: gpuhop shell {handle.record.id}")
        options["detach"] = True
    with foreground.cancel_on_ctrl_c(handle, options.get("json", False)):
        submit_resume(handle, planned, options, force)
    follow_or_detach(handle, options)


@click.command(cls=GroupedCommand)
@job_argument(required=True)
@job_options("extend")
@job_options("resume")
def extend(job: str, **flags: Any) -> None:
    """Add tasks to the sweep JOB, skipping those that it has, and follow it.

    New values of a parameter are crossed with those that the sweep has of the others. A sweep that has ended is
    submitted again, and only then can its resources and limits be changed.

    \b
    Examples:
      gpuhop extend lr -p seed=3..4
      gpuhop extend lr --samples 32 -d
      gpuhop extend sweep -f more-commands.txt
    """
    from ...jobs.extend import extend as add_tasks

    options = given_options(flags)
    handle = JobHandle(records.find(job))
    has_added = add_tasks(handle, options, confirm_plan, output.warn)
    if not has_added and handle.last_status and handle.last_status.has_ended:
        foreground.detach(handle, options.get("json", False))
    follow_or_detach(handle, options)


def _start(kind: str, named: str | None, command: tuple[str, ...], flags: dict[str, Any]) -> None:
    draft = draft_or_dry_run(kind, named, {**flags, "command": list(command)} if command else flags)
    follow_or_detach(submit_draft(draft), draft.options)


def draft_or_dry_run(kind: str, named: str | None, flags: Options) -> "Draft":
    """Return the checked draft of a job, or for --dry-run print it and exit."""
    from ...jobs.create.draft import create_draft

    draft = create_draft(kind, named, flags, output.warn)
    if draft.options.get("dry-run"):
        from ...ui import dry_run

        dry_run.show(draft)
        sys.exit(0)
    return draft


def submit_draft(draft: "Draft") -> JobHandle:
    """Submit a draft, asking first if it costs money, and return the job's handle."""
    from ...jobs.submit import submit

    with foreground.cancel_on_ctrl_c(draft.handle, draft.options.get("json", False)):
        submit(draft, confirm_plan)
    return draft.handle


def follow_or_detach(handle: JobHandle, options: Options) -> NoReturn:
    """Follow a submitted job and forward its ports, or with -d detach once it needs no client. Then exit."""
    as_json, detaches = options.get("json", False), options.get("detach", False)
    serves = any(map(options.get, ("port", "tensorboard", "jupyter")))
    if detaches and serves:
        output.say(f"to forward its ports: gpuhop forward {handle.record.id}")
    awaited = stages.awaited(handle.record)
    if detaches and not awaited:
        foreground.detach(handle, as_json)
    if serves and not detaches:
        from ...features.attach.connection import AttachConnection
        from . import forward

        forwarder = forward.requested_tunnels(AttachConnection(handle), options, owns_stdout=False)
        foreground.follow(handle, as_json, is_owner=True, on_status=forwarder.reconcile)
    foreground.follow(handle, as_json, is_owner=True, only_past_stage=awaited if detaches else None)
