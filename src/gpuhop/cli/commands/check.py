"""This module defines the command `check`."""

import os
import sys
from typing import NoReturn

import click

from ... import backends
from ...config.paths import project_root
from ...jobs.create import workspace
from ...model import parsers
from ...model.target import Target
from ...remote.checks import findings
from ...remote.checks.findings import Finding
from ...remote.host import preflight
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from ...ui import output
from ...ui.confirm import confirm_plan
from ..arguments import Parsed, complete_from_config, json_option


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(readable=False))
@click.option("--on", metavar="TARGET", help="Where the paths are.", shell_complete=complete_from_config("targets"))
@click.option("--deep", is_flag=True, help="Also decompress files, and read them through.")
@click.option(
    "--allow", metavar="CODE", multiple=True, type=Parsed(parsers.one_of(*findings.CODES)), help="Leave out this code."
)
@click.option("-y", "--yes", is_flag=True, help="Rent a CPU pod without asking, where one is needed.")
@json_option
def check(paths: tuple[str, ...], on: str | None, deep: bool, allow: tuple[str, ...], yes: bool, as_json: bool) -> None:
    """Check the data and the code in each PATH. With none: this project, and the environment. Exits 1 on an error.

    On another target, a relative PATH is what --data means by it.

    \b
    Examples:
      gpuhop check data/ train.py
      gpuhop check --on stat --deep /scratch/me/shards
    """
    if paths and on in (None, "local"):
        found = preflight.trees(list(paths), deep)
    else:
        target = backends.load_config().target(on or "local")
        found = [] if paths else preflight.trees([os.path.relpath(project_root(os.getcwd()))], deep)
        found += _check_on_target(target, list(paths), deep, yes)
    report_findings([each for each in found if each.code not in allow], as_json)


def report_findings(found: list[Finding], as_json: bool) -> NoReturn:
    """Print the findings, and exit with 1 if any is an error."""
    errors = findings.errors(found)
    if as_json:
        output.show_json({"ok": not errors, "findings": [each._asdict() for each in found]})
    else:
        output.show(f"{each.severity}: {output.plain(each.describe())}" for each in found)
        output.say(f"{formatting.count(len(errors), 'error')}, {formatting.count(len(found) - len(errors), 'warning')}")
    sys.exit(1 if errors else 0)


def _check_on_target(target: Target, typed: list[str], deep: bool, yes: bool) -> list[Finding]:
    """Check the typed paths on a target, or with none, its environment. Use a probe job where only a pod can."""
    backend = backends.connect(target)
    if backend.kind.is_mirrored or (backend.kind.runs_pods and not typed):
        from ...jobs.create import probe_job

        if deep and typed:
            raise GpuhopError(f"--deep is not supported on {target.name}, whose files only a pod can see")
        with probe_job.run(target, {"data": typed}, yes, confirm_plan) as (handle, status):
            return handle.findings(status)
    call = backend.transport.call
    if typed:
        return call(preflight.trees, workspace.data_paths(backend, typed), deep)
    quota = call(preflight.quota, target.settings["quota"]) if "quota" in target.settings else []
    return call(preflight.machine, backend.storage_root(), target.settings.get("setup", [])) + quota
