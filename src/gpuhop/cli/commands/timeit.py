"""This module defines the command `timeit`."""

import shlex
import sys
import textwrap
from typing import TYPE_CHECKING, Any

import click

from ...jobs.handle import JobHandle
from ...jobs.logs import LogStream
from ...model import parsers
from ...remote.system import formatting
from ...ui import output, summary, views
from .. import foreground
from ..arguments import Parsed, given_options, job_options
from ..help import GroupedCommand, HelpOption
from . import run

if TYPE_CHECKING:
    from ...features.timeit import Timing

# The options of `run` that make no sense here, each with the value that turns it off in a config file.
_OFF: dict[str, Any] = {
    **dict.fromkeys(("smoke", "tensorboard"), None),
    **dict.fromkeys(("detach", "requeue", "profile", "ranks-per-gpu"), False),
    **{name: [] for name in ("keep", "port", "debug")},
    "nodes": 1,
}
_NOT_OFFERED = {
    *_OFF,
    "smoke-env",
    "smoke-until",
    "profile-window",
    "profile-stacks",
    "max-requeues",
    "save-signal",
    "from",
}


class _View(views.OutputView):
    """This view sends what the statements print to stderr, since stdout is for the timings."""

    def __init__(self, handle: JobHandle) -> None:
        super().__init__(handle)
        self._logs = LogStream(handle.store, output.write_error, prefixed=False)


def _parse_argv(text: str) -> list[str]:
    if not text.strip():
        raise ValueError("it is empty")
    return shlex.split(text)


@click.command(cls=GroupedCommand)
@click.option(
    "-s", "--python-setup", "preamble", metavar="CODE", multiple=True, help="Python to run once first; repeatable."
)
@click.option("-r", "--repeat", metavar="N", type=Parsed(parsers.positive), help="Repeats. The default is 5 to 21.")
@click.option(
    "-n", "--number", metavar="N", type=Parsed(parsers.positive), help="Calls in each repeat. The default fills 30ms."
)
@click.option(
    "--interpreter",
    "python",
    cls=HelpOption,
    former_names=["--python"],
    metavar="CMD",
    type=Parsed(_parse_argv),
    default="python3",
    help="The command that starts Python, such as 'uv run python'. The default is python3.",
)
@job_options("run")
@click.argument("statements", metavar="STATEMENT...", nargs=-1, required=True)
def timeit(
    preamble: tuple[str, ...],
    repeat: int | None,
    number: int | None,
    python: list[str],
    statements: tuple[str, ...],
    **flags: Any,
) -> None:
    """Time each STATEMENT in a job, waiting for the GPU to finish, and compare it with the first.

    The first call is reported apart. A job that succeeds and cost nothing is removed.

    \b
    Examples:
      gpuhop timeit -s 'import torch; x = torch.randn(4096, 4096).cuda(); h = x.half()' 'x @ x' 'h @ h'
      gpuhop timeit --on stat -g h100:1 --interpreter 'uv run python' -s 'from model import f, x' 'f(x)'
    """
    from ...features import timeit as timings

    if any(line.startswith(("import ", "from ")) for line in flags["setup"]):
        raise click.UsageError("--setup is bash, as for `run`. Python goes after -s or --python-setup.")
    sources = [textwrap.dedent(statement) for statement in statements]
    command = timings.command(python, textwrap.dedent("\n".join(preamble)), sources, repeat, number)
    draft = run.draft_or_dry_run("run", None, {"name": "timeit", **_OFF, **given_options(flags), "command": command})
    handle, as_json = draft.handle, draft.options.get("json", False)
    run.submit_draft(draft)
    status = foreground.follow_to_end(handle, _View(handle), as_json)
    if status.state != "succeeded":
        output.say(f"{summary.headline(status)}\nTo learn why: gpuhop why {handle.record.id}")
        if as_json:
            output.show_json(status.to_json())
        sys.exit(status.command_exit_code or 1)
    devices, found = timings.collect(handle, statements)
    if as_json:
        rows = [timing._asdict() for timing in found]
        output.show_json({"target": handle.record.target.name, "devices": devices, "statements": rows})
    else:
        output.show(_describe(devices, found))
    if status.cost is None:
        handle.remove(status)
        handle.prune_code()
    else:  # It stays in `ls`, with its cost.
        output.say(f"it cost {formatting.money(status.cost)}")


timeit.params = [param for param in timeit.params if (param.name or "").replace("_", "-") not in _NOT_OFFERED]


def _describe(devices: list[str], found: list["Timing"]) -> list[str]:
    rows = [["MEDIAN", "SPREAD", "FIRST CALL", "CALLS", "AGAINST THE FIRST", "STATEMENT"]]
    for timing in found:
        rows.append(
            [
                _time(timing.median),
                f"{(timing.q3 - timing.q1) / timing.median:.1%}",
                _time(timing.first),
                f"{len(timing.samples)} x {timing.calls:,}",
                "-" if timing is found[0] else _comparison(timing, found[0]),
                output.shorten(output.one_line(timing.statement), 80),
            ]
        )
    if len(found) == 1:
        rows = [row[:4] + row[5:] for row in rows]
    where = output.one_line(", ".join(devices)) or "the CPU"
    return [*output.table(rows), f"On {where}. The spread is that of the middle half of the repeats."]


def _comparison(timing: "Timing", base: "Timing") -> str:
    text = f"{timing.ratio:,.2f}x slower" if timing.ratio >= 1 else f"{1 / timing.ratio:,.2f}x faster"
    if timing.q1 <= base.q3 and base.q1 <= timing.q3:
        text += ", within noise"
    return text


def _time(seconds: float) -> str:
    from ...features.trace import tables

    return tables.time(seconds * 1e9).text
