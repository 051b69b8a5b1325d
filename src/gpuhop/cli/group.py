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

# Each command's module, and its line in --help.
_COMMANDS = {
    "run": ("run", "Run one command on a free GPU."),
    "sweep": ("run", "Run many tasks, one on each GPU at a time."),
    "sbatch": ("run", "Run a Slurm batch script as it is, with or without Slurm."),
    "shell": ("shell", "Open a terminal beside the GPUs, or attach to a job."),
    "ls": ("status", "List jobs, newest first."),
    "status": ("status", "Show a job and its tasks."),
    "logs": ("logs", "Print what a job's tasks have printed."),
    "wait": ("logs", "Wait for a job to end, and exit with its code."),
    "cancel": ("cancel", "Stop jobs, or single tasks."),
    "resume": ("run", "Run the tasks of a job that did not succeed."),
    "extend": ("run", "Add tasks to a sweep."),
    "fetch": ("fetch", "Download a job's files."),
    "rm": ("cancel", "Delete jobs that have ended, with their logs and outputs."),
    "check": ("check", "Look for faults in data, code and environment."),
    "why": ("why", "Say why a job failed, waits or has gone quiet."),
    "env": ("env", "Print an environment, or compare two."),
    "trace": ("trace", "Say where the time went, or what changed."),
    "timeit": ("timeit", "Time statements of PyTorch, JAX or plain Python."),
    "report": ("report", "Show a sweep's parameters and metrics as a table or a page."),
    "target": ("target", "Add, list, check and remove the places where jobs run."),
    "gpus": ("gpus", "Show free GPUs, queues and prices on every target."),
    "forward": ("forward", "Forward a job's ports to this machine."),
    "cp": ("cp", "Copy files to, from or between targets."),
    "image": ("image", "Build a container image for a target."),
    "python-env": ("python_env", "List and remove the Python environments on a target."),
    "repo": ("repo", "Check, fix and update the git repository."),
    "completion": ("completion", "Print the script that sets up shell completion."),
}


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

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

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
    """Run a GPU job, or a sweep of thousands, and lose nothing.

    \b
    Examples:
      gpuhop run -- python train.py
      gpuhop sweep -p lr=1e-4,3e-4 -p seed=0..3 -- python train.py --lr {lr} --seed {seed}
      gpuhop status

    A JOB is an id, the start of one, or a name.
    """
    from ..ui import log_handler

    log_handler.install()
    if list_folder(rentals_folder()):
        from ..jobs import leftovers

        leftovers.end_all()
