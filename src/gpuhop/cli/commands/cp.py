"""This module defines the command `cp`."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator

import click

from ...features.copy import endpoints
from ...features.copy.copy import Copy, Tally
from ...model import parsers
from ...model.log import log
from ...remote.system import formatting
from ...ui import output
from ..arguments import json_option

_MAX_WARNINGS = 20


@click.command()
@click.argument("source", metavar="SRC", type=click.Path(readable=False))
@click.argument("destination", metavar="DST", type=click.Path(readable=False))
@click.option("-c", "--checksum", is_flag=True, help="Also compare files whose size and time are the same.")
@click.option("-y", "--yes", is_flag=True, help="Rent a CPU pod without asking, where one is needed.")
@json_option
def cp(source: str, destination: str, checksum: bool, yes: bool, as_json: bool) -> None:
    """Copy the file or folder SRC to DST. Each is a path here, or TARGET:PATH.

    It skips what is already there, so the same command finishes a copy that was cut off. Exits 1 if it left
    anything out.

    If DST is a folder or ends in a slash, SRC goes into it. A DST that has the folder's own name, or that this
    command made, is the copy itself. On a target, a relative PATH is what --data means by it, and ~ is your home there.

    \b
    Examples:
      gpuhop cp data stat:data
      gpuhop cp lab:/data/me/cache/x.npy stat:~/.cache/
      gpuhop cp runpod:/workspace/checkpoints .
    """
    ends = endpoints.find(source, False, output.warn), endpoints.find(destination, True, output.warn)
    try:
        with _bar() if sys.stderr.isatty() else contextlib.nullcontext() as show:
            tally = Copy(*ends, checksum, functools.partial(_confirm, yes=yes), show).run()
    except KeyboardInterrupt:
        output.say("stopped. The same command goes on from here")
        raise
    _report(tally)
    if as_json:
        output.show_json(dataclasses.asdict(tally))
    sys.exit(1 if tally.missed else 0)


def _confirm(end: endpoints.End, yes: bool) -> None:
    """Ask for the user's agreement if reaching this end's files costs money."""
    if end.access.cost_lines:
        from ...ui import confirm

        confirm.agree(f"to reach the files of {end.place}, this rents:", end.access.cost_lines, yes)


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[int, int], None]]:
    """Yield a function that updates a progress bar, given the bytes done and the total.

    The bar appears with the first bytes, since until then the terminal may be needed for a question.
    """
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, highlight=False)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.DownloadColumn()
    speed = progress.TransferSpeedColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, *speed, console=console, transient=True, redirect_stderr=False)
    task = bar.add_task("")

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    def stop_bar() -> None:
        if bar.live.is_started:
            bar.stop()

    def say_without_bar(message: str) -> None:
        stop_bar()
        say(message)

    say, log.handler = log.handler, say_without_bar
    try:
        yield show
    finally:
        log.handler = say
        stop_bar()


def _report(tally: Tally) -> None:
    for each in tally.missed[:_MAX_WARNINGS]:
        output.warn(output.one_line(f"{each['path']} was left out, as {each['reason']}"))
    text = f"copied {formatting.count(tally.copied, 'file')}, {parsers.show_size(tally.sent)}, to {tally.destination}"
    if tally.skipped:
        text += f"; {tally.skipped:,} already there"
    if tally.missed:
        text += f"; {len(tally.missed):,} left out"
    output.say(output.one_line(text))
