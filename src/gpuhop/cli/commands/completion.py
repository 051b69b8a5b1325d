"""This module defines the command `completion`."""

import click

from ...ui import output


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and jobs in SHELL.

    \b
    Examples:
      eval "$(gpuhop completion bash)"     # in ~/.bashrc; likewise for zsh
      gpuhop completion fish | source      # in config.fish
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    output.show([completer(ctx.find_root().command, {}, "gpuhop", "_GPUHOP_COMPLETE").source()])
