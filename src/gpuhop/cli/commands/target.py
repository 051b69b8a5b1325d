"""This module defines the commands `target add`, `target ls`, `target check` and `target rm`."""

import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from ... import backends
from ...backends import kinds
from ...model import parsers
from ...model.parsers import show_size
from ...model.target import DEFAULT_ROOT, Setting
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...ui import output
from ..arguments import Function, complete_from_config, json_option
from ..help import GroupedCommand, HelpOption

if TYPE_CHECKING:
    from ...features.target_check import Step
    from ...remote.host.discovery import Machine

_METAVARS: dict[Callable[[str], Any], str] = {
    parsers.duration: "DURATION",
    parsers.time_limit: "DURATION",
    parsers.size: "SIZE",
    parsers.boolean: "true|false",
}

_complete_name = complete_from_config("targets")


@click.group()
def target() -> None:
    """Add, list, check and remove the places where jobs run.

    \b
    Example:
      gpuhop target add stat me@login.example.edu
    """


def _setting_options(function: Function) -> Function:
    """Add an option for each setting of any kind of target."""
    for heading, settings in reversed(kinds.setting_groups().items()):
        for setting in reversed(settings):
            function = _declare(setting, heading)(function)
    return function


def _declare(setting: Setting, heading: str) -> Callable[[Function], Function]:
    """Return the click decorator for one setting."""
    flag = "--" + setting.name.replace("_", "-")
    flags = [flag, flag[:-1]] if setting.repeats and flag.endswith("s") else [flag]
    flags, former_names = ([setting.flag], flags) if setting.flag else (flags, [])
    return click.option(
        *flags,
        setting.name,
        cls=HelpOption,
        heading=heading,
        former_names=former_names,
        multiple=setting.repeats,
        metavar=_METAVARS.get(setting.parse),
        help=setting.help,
    )


@target.command(cls=GroupedCommand, short_help="Inspect a machine, and add it to your config.")
@click.argument("name")
@click.argument("address", metavar="[[USER@]HOST]", required=False)
@click.option(
    "--kind",
    type=click.Choice([name for name, kind in kinds.KINDS.items() if not kind.is_local]),
    help="The kind of target. Left out, it is slurm if the host has Slurm, and otherwise ssh.",
)
@_setting_options
@click.option("-y", "--yes", is_flag=True, help="Replace a target of the same name, with all its settings.")
@json_option
def add(name: str, address: str | None, yes: bool, as_json: bool, **flags: Any) -> None:
    """Inspect HOST, show what it offers, and add it to your config. Leave HOST out on a login node itself.

    \b
    Examples:
      gpuhop target add stat me@login.example.edu
      gpuhop target add lab gpubox --root /data/me/gpuhop --ssh-args='-p 2222'
      gpuhop target add kube --kind kubernetes --namespace lab --volume my-claim
      gpuhop target add runpod --kind runpod --volume-size 100G
    """
    import shlex

    from ...config import paths
    from ...features import target_check, targets

    if name == "local" or not re.fullmatch(r"\w[\w.-]*", name):
        raise GpuhopError("a target's name is made of letters, digits, dots and dashes, and is not `local`")
    former = backends.load_config().targets.get(name)
    if former and not yes:
        raise GpuhopError(f"there is already a target '{name}'. Add -y to replace it, or edit {paths.user_config()}")
    if address and flags["host"] not in (None, address):
        raise click.UsageError("The host is given twice.")
    typed = {key: list(value) if isinstance(value, tuple) else value for key, value in flags.items() if value}
    if address:
        typed["host"] = address
    if "ssh_args" in typed:
        typed["ssh_args"] = [
            w for text in typed["ssh_args"] for w in (shlex.split(text) if text[:1] == "-" else [text])
        ]
    table, machine = targets.discover(name, typed)
    targets.write(name, table)
    if former and (dropped := [key for key in former.settings if key not in table]):
        output.warn(f"the new {name} lacks these settings of the one that it replaces: {', '.join(dropped)}")
    steps = [] if machine else list(target_check.check(targets.validate(name, table)))
    if as_json:
        output.show_json(
            {
                "name": name,
                **table,
                "found": _as_json(machine) if machine else {"steps": [step._asdict() for step in steps]},
            }
        )
    else:
        output.show(_describe(machine) if machine else [_describe_step(name, step) for step in steps])
        output.show(["", f"[targets.{name}]"] + [f"{key} = {_toml(v)}" for key, v in table.items()])
    output.say(f"added {name} to {paths.user_config()}. Next: gpuhop target check {name}")


def _describe(machine: "Machine") -> list[str]:
    rows = [("host:", machine.host), ("python:", machine.python)]
    if machine.gpus:
        rows.append(("GPUs:", machine.gpus))
    if machine.site:
        for partition in machine.site.partitions:
            name = f"{partition.name} (default)" if partition.default else partition.name
            gpus = "GPUs " + ", ".join(partition.gpus) if partition.gpus else "no GPUs"
            rows.append(("partition:", f"{name}: {gpus}; up to {partition.time}"))
        if machine.site.accounts:
            rows.append(("accounts:", ", ".join(machine.site.accounts)))
    rows.append(("containers:", ", ".join(machine.runtimes) or "none found"))
    rows += [("folder:", f"{folder.path}: {show_size(folder.free)} free") for folder in machine.folders]
    return [f"{name:<13}{value}" for name, value in rows]


def _as_json(machine: "Machine") -> Json:
    found: Json = {
        "host": machine.host,
        "python": machine.python,
        "has_slurm": machine.scheduler == "slurm",
        "runtimes": machine.runtimes,
        "folders": [folder._asdict() for folder in machine.folders],
    }
    if machine.site:
        found.update(partitions=[each._asdict() for each in machine.site.partitions], accounts=machine.site.accounts)
    if machine.gpus:
        found["gpus"] = machine.gpus
    return found


def _describe_step(target: str, step: "Step") -> str:
    lines = step.detail.splitlines()
    if step.fix:
        lines += step.fix.splitlines()
    return f"{'ok' if step.ok else 'FAILED':<8}{target}: {step.name}: " + "\n        ".join(lines)


def _toml(value: object) -> str:
    """Return a setting's value as TOML, which spells strings, numbers and lists as JSON does."""
    import json

    return json.dumps(value, ensure_ascii=False)


@target.command("ls", short_help="List targets.")
@json_option
def list_targets(as_json: bool) -> None:
    """List targets.

    \b
    Example:
      gpuhop target ls
    """

    known = backends.load_config().targets.values()
    if as_json:
        output.show_json([{"name": each.name, "kind": each.kind, **each.settings} for each in known])
        return
    rows = [
        (
            t.name,
            t.kind,
            t.settings.get("host", "-"),
            t.settings.get("root", "-" if kinds.of(t).runs_pods else DEFAULT_ROOT),
        )
        for t in known
    ]
    output.show(output.table([("NAME", "KIND", "HOST", "ROOT"), *rows]))


@target.command(short_help="Check that jobs can run on a target.")
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=_complete_name)
@json_option
def check(names: tuple[str, ...], as_json: bool) -> None:
    """Check what a first job needs, by default for every target. Exits 1 if a step fails.

    On Slurm, the target's `setup` is tried in a small job.

    \b
    Example:
      gpuhop target check stat
    """
    from ...features import target_check

    configured = backends.load_config()
    steps = []
    for each in [configured.target(name) for name in names or configured.targets]:
        for step in target_check.check(each):
            steps.append({"target": each.name, **step._asdict()})
            if not as_json:
                output.show([_describe_step(each.name, step)])
    ok = all(step["ok"] for step in steps)
    if as_json:
        output.show_json({"ok": ok, "steps": steps})
    sys.exit(0 if ok else 1)


@target.command("rm", short_help="Remove a target from your config.")
@click.argument("name", shell_complete=_complete_name)
@click.option("-y", "--yes", is_flag=True, hidden=True)
def remove_target(name: str, yes: bool) -> None:
    """Remove NAME from your config. Its jobs go on, and can still be followed and fetched.

    \b
    Example:
      gpuhop target rm stat
    """
    from ...features import targets

    if kinds.of(backends.load_config().target(name)).is_local:
        raise GpuhopError("the target `local` is built in")
    targets.write(name, None)
    output.say(f"removed the target {name}")
