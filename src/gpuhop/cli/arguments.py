"""These functions declare click's parameters, most of them from the table in `model/options.py`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from .. import backends
from ..model import parsers
from ..model.options import OPTION_GROUPS, OPTIONS, Option
from ..remote.system.errors import GpuhopError
from .help import HelpOption

Function = TypeVar("Function", bound=Callable[..., Any])

_ONLY_ONCE = ("file", "table", "wandb")  # Letting the last one win would drop tasks.

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """This parameter type converts text with a parser that raises ValueError, as those of `model/parsers.py` do."""

    name = "value"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def job_argument(many: bool = False, required: bool = False) -> Callable[[Function], Function]:
    """Return a decorator that adds the argument JOB, passed as `job`, or with `many` as `jobs`."""
    name, count = ("jobs", -1) if many else ("job", 1)
    metavar = ("JOB" if required else "[JOB]") + ("..." if many else "")
    return click.argument(name, nargs=count, required=required, metavar=metavar, shell_complete=_complete_jobs)


def tasks_option(help: str) -> Callable[[Function], Function]:
    """Return a decorator that adds the repeatable option --task, passed as `tasks`."""
    return click.option("--task", "tasks", metavar="N", type=Parsed(parsers.whole_number), multiple=True, help=help)


def job_options(command: str) -> Callable[[Function], Function]:
    """Return a decorator that adds every option of the table that this command takes."""

    def decorate(function: Function) -> Function:
        for heading, options in reversed(OPTION_GROUPS.items()):
            for option in reversed(options):
                if command in option.commands:
                    function = _declare(option, heading)(function)
        return function

    return decorate


def given_options(values: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were typed, by long name."""
    typed = {name.replace("_", "-"): value for name, value in values.items() if value is not None and value != ()}
    for name in _ONLY_ONCE:
        if len(typed.get(name, ())) > 1:
            raise click.UsageError(f"--{name} is given twice, and a sweep takes one. Join the files first.")
        if name in typed:
            (typed[name],) = typed[name]
    return {name: list(value) if OPTIONS[name].repeats else value for name, value in typed.items()}


def complete_from_config(section: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Return a shell completer for the names in a section of the config: "targets" or "jobs"."""

    def complete(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
        try:
            return [name for name in getattr(backends.load_config(), section) if name.startswith(typed)]
        except GpuhopError:
            return []

    return complete


def _declare(option: Option, heading: str) -> Callable[[Function], Function]:
    """Return the click decorator for one option of the table."""
    names = [f"--{option.name}"]
    if option.short:
        names.insert(0, option.short)
    key = option.name.replace("-", "_")
    if option.metavar is None:
        # Each flag has an opposite, so that it can override a config file. Help lists only the first.
        opposite = f"--{option.name[3:]}" if option.name.startswith("no-") else f"--no-{option.name}"
        flag = click.option(
            *names, key, cls=HelpOption, heading=heading, flag_value=True, default=None, help=option.help
        )
        negation = click.option(opposite, key, flag_value=False, default=None, hidden=True)
        return lambda function: flag(negation(function))
    is_path = option.metavar in ("FILE", "DIR", "PATH")
    return click.option(
        *names,
        key,
        cls=HelpOption,
        heading=heading,
        metavar=option.metavar,
        type=click.Path(readable=False) if is_path else Parsed(option.parse),
        multiple=option.repeats or option.name in _ONLY_ONCE,
        help=option.help,
        shell_complete=complete_from_config("targets") if option.name == "on" else None,
    )


def _complete_jobs(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from ..jobs import records

    names = (name for record in records.newest_first() for name in (record.id, record.name))
    return [name for name in dict.fromkeys(names) if name.startswith(typed)][:100]
