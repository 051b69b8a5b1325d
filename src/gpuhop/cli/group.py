"""The `gpuhop` command. A sub-command's module is imported only when it is needed."""

import importlib
import os
import signal
import sys
from typing import Any

import click

from .. import __version__
from ..formats.files import list_folder
from ..model import notices
from ..transport.home import rentals
from . import output

_MODULES = {
    "run": "start",
    "sweep": "start",
    "shell": "shell",
    "ls": "listing",
    "status": "listing",
    "logs": "follow",
    "wait": "follow",
    "cancel": "manage",
    "resume": "start",
    "fetch": "fetch",
    "rm": "manage",
    "check": "check",
    "why": "why",
    "env": "env",
    "trace": "trace",
    "timeit": "timeit",
    "report": "results",
    "target": "target",
    "gpus": "gpus",
    "forward": "forward",
    "cp": "cp",
    "image": "image",
    "repo": "repo",
    "completion": "completion",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _MODULES:
            command: click.Command = getattr(importlib.import_module(f".{_MODULES[cmd_name]}", __package__), cmd_name)
            return command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        from ..model.spelling import suggestion

        raise click.UsageError(f"No such command '{cmd_name}'.{suggestion(cmd_name, _MODULES)}", ctx)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:  # The reader, such as `head`, has had enough.
            os._exit(128 + signal.SIGPIPE)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, "--version", message="gpuhop %(version)s")
def gpuhop() -> None:
    """Run a GPU job, or a sweep of thousands, and lose nothing.

    \b
    Examples:
      gpuhop run -- python train.py
      gpuhop sweep -p lr=1e-4,3e-4 -p seed=0..3 -- python train.py --lr {lr} --seed {seed}
      gpuhop status

    A JOB is an id, the start of one, or a name.
    """
    notices.listeners.append(output.say)
    if list_folder(rentals()):
        from ..client import leftovers

        leftovers.end_all()
