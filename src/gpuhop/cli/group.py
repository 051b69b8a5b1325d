"""This module defines the `gpuhop` command. A sub-command's module is imported only when it is needed."""

import importlib
import os
import signal
import sys
from typing import Any

import click

from .. import __version__
from ..config.paths import rentals_folder
from ..remote.system.files import list_folder

# Under each heading of --help: the commands, each with its module and its line there.
_COMMAND_GROUPS = {
    "Start a job": {
        "run": ("run", "Run one command on a free GPU."),
        "sweep": ("run", "Run a grid, a search or a file of commands on every GPU."),
        "sbatch": ("run", "Run a Slurm batch script as it is, with or without Slurm."),
        "shell": ("shell", "Open a terminal or a notebook on a GPU, or attach to a job."),
    },
    "Follow it, and get the results": {
        "ls": ("status", "List jobs, newest first."),
        "status": ("status", "Show a job and its tasks."),
        "logs": ("logs", "Print what a job's tasks have printed."),
        "why": ("why", "Say why a job failed, waits or has gone quiet."),
        "report": ("report", "Show a sweep's parameters and metrics as a table or a page."),
        "fetch": ("fetch", "Download a job's files."),
        "wait": ("logs", "Wait for a job to end, and exit with its code."),
        "forward": ("forward", "Forward a job's ports to this machine."),
    },
    "Change it": {
        "cancel": ("cancel", "Stop jobs, or single tasks."),
        "resume": ("run", "Run the tasks of a job that did not succeed."),
        "extend": ("run", "Add tasks to a sweep."),
        "rm": ("cancel", "Delete jobs that have ended, with their logs and outputs."),
    },
    "Clusters and clouds": {
        "target": ("target", "Add, list, check and remove the places where jobs run."),
        "gpus": ("gpus", "Show free GPUs, queues and prices on every target."),
        "cp": ("cp", "Copy files to, from or between targets."),
        "python-env": ("python_env", "List and remove the Python environments on a target."),
        "image": ("image", "Build a container image for a target."),
    },
    "Check and profile": {
        "check": ("check", "Look for faults in data, code and environment."),
        "env": ("env", "Print a job's packages, driver and GPUs, or compare two jobs'."),
        "trace": ("trace", "Say where a profile's time went, or compare two profiles."),
        "timeit": ("timeit", "Time statements of PyTorch, JAX or plain Python."),
    },
    "Other commands": {
        "repo": ("repo", "Check, fix and update the git repository."),
        "completion": ("completion", "Print the script that sets up shell completion."),
    },
}
_COMMANDS = {name: entry for group in _COMMAND_GROUPS.values() for name, entry in group.items()}


class _Commands(click.Group):
    """This group imports each command on demand, and lists them in --help without importing any."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            module, summary = _COMMANDS[cmd_name]
            command: click.Command = getattr(
                importlib.import_module(f".commands.{module}", __package__), cmd_name.replace("-", "_")
            )
            command.short_help = summary
            return command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        from ..model.spelling import suggestion

        raise click.UsageError(f"No such command '{cmd_name}'.{suggestion(cmd_name, _COMMANDS)}", ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for heading, commands in _COMMAND_GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, (_, summary) in commands.items()])
        click.Command.format_options(self, ctx, formatter)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
            os._exit(128 + signal.SIGPIPE)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, "--version", message="gpuhop %(version)s")
def gpuhop() -> None:
    """Run a GPU job, or a sweep of thousands, on the compute that you have.

    \b
    Examples:
      gpuhop run -- python train.py
      gpuhop sweep -p lr=1e-4,3e-4 -p seed=0..3 -- python train.py --lr {lr} --seed {seed}
      gpuhop status

    A JOB is an id, the start of one, or a name. `gpuhop COMMAND --help` has a command's options.
    """
    from ..ui import log_handler

    log_handler.install()
    if list_folder(rentals_folder()):
        from ..jobs import leftovers

        leftovers.end_all()
