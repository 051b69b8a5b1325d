"""This module defines the commands `env` and `env diff`."""

import os

import click

from ... import backends
from ...features.why import environment
from ...features.why.environment_diff import Environment, differences, render
from ...jobs import records
from ...jobs.handle import JobHandle
from ...model.target import Target
from ...remote.system.errors import GpuhopError
from ...ui import output
from ...ui.confirm import confirm_plan
from ..arguments import complete_from_config, json_option


@click.command()
@click.argument("words", metavar="[JOB] | diff A B", nargs=-1)
@click.option("--on", metavar="TARGET", help="A target's, not a job's.", shell_complete=complete_from_config("targets"))
@click.option("-a", "--all", "with_cpu", is_flag=True, help="With diff, compare the CPUs too.")
@click.option("-y", "--yes", is_flag=True, help="Rent a CPU pod without asking, where one is needed.")
@json_option
def env(words: tuple[str, ...], on: str | None, with_cpu: bool, yes: bool, as_json: bool) -> None:
    """Print the environment that JOB ran in, by default the latest, fit to paste into a bug report.

    `diff` compares two, each a job, a target, or a saved report of this command or of torch.utils.collect_env.

    \b
    Examples:
      gpuhop env train
      gpuhop env diff train colleague.txt
    """
    is_diff = words[:1] == ("diff",)
    if is_diff:
        is_valid = len(words) == 3 and not on
    elif on:
        is_valid = not words
    else:
        is_valid = len(words) <= 1
    if not is_valid:
        raise click.UsageError("Give a JOB, or --on TARGET, or diff A B.")
    if is_diff:
        _show_differences(words[1], words[2], with_cpu, yes, as_json)
        return
    if on or not (words or records.newest_first()):
        found = _of_target(backends.load_config().target(on or "local"), yes)
    else:
        found = environment.of_job(JobHandle(records.find(words[0] if words else None)))
    if as_json:
        output.show_json({key: value for key, value in found._asdict().items() if key != "lists_all_packages"})
    else:
        output.show(map(output.one_line, render(found)))


def _show_differences(a: str, b: str, with_cpu: bool, yes: bool, as_json: bool) -> None:
    rows = differences(_find(a, yes), _find(b, yes), with_cpu)
    if as_json:
        output.show_json({"differences": rows})
    elif rows:
        cells = [[output.shorten(output.one_line(row[key] or "-"), 60) for key in ("key", "a", "b")] for row in rows]
        output.show(output.table([["", a, b], *cells]))
    else:
        output.say("there are no differences")


def _find(subject: str, yes: bool) -> Environment:
    """Return the environment of a saved report, a target or a job, tried in that order."""
    if subject == "-" or (os.path.exists(subject) and not os.path.isdir(subject)):
        return environment.of_file(subject)
    targets = backends.load_config().targets
    if subject in targets:
        return _of_target(targets[subject], yes)
    try:
        record = records.find(subject)
    except GpuhopError as error:
        raise GpuhopError(f"{subject} is no file and no target, and {error}") from None
    return environment.of_job(JobHandle(record))


def _of_target(target: Target, yes: bool) -> Environment:
    """Return a target's environment. Where jobs run in pods, this takes a probe job."""
    if not backends.connect(target).kind.runs_pods:
        return environment.of_machine(target)
    from ...jobs.create import probe_job

    with probe_job.run(target, {}, yes, confirm_plan) as (handle, _):
        return environment.of_job(handle)
