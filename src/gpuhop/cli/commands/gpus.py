"""This module defines the command `gpus`."""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Iterator, Sequence

import click

from ... import backends
from ...backends import kinds
from ...features.capacity import query
from ...features.capacity.query import Answers
from ...model import parsers
from ...model.target import Target
from ...remote.gpus import capacity
from ...remote.gpus.capacity import Capacity, Gpus, Holder
from ...remote.system import formatting
from ...ui import output
from ..arguments import Parsed, complete_from_config, json_option

_EVERY_SECONDS = 15.0


def _seconds(text: str) -> float:
    if not (seconds := parsers.pause(text)):
        raise ValueError("it must be more than zero")
    return seconds


@click.command()
@click.option(
    "--on",
    metavar="TARGET",
    help="Only this one, with its nodes and who holds them.",
    shell_complete=complete_from_config("targets"),
)
@click.option("--watch", is_flag=True, help="Keep asking, until Ctrl-C.")
@click.option("--every", metavar="DURATION", type=Parsed(_seconds), help="The pause of --watch. The default is 15s.")
@click.option(
    "--timeout", metavar="DURATION", type=Parsed(_seconds), default=30.0, help="For each target. The default is 30s."
)
@json_option
def gpus(on: str | None, watch: bool, every: float | None, timeout: float, as_json: bool) -> None:
    """Ask all targets at once for their GPUs, waiting jobs, prices and quotas. A ? is what a target does not tell.

    Exits 1 if no target answered.

    \b
    Examples:
      gpuhop gpus
      gpuhop gpus --on stat
      gpuhop gpus --watch --every 1m
    """
    if every and not watch:
        raise click.UsageError("--every is the pause of --watch. Add that.")
    known = backends.load_config()
    targets = sorted(known.targets.values(), key=lambda t: kinds.of(t).charges) if on is None else [known.target(on)]
    every = (every or _EVERY_SECONDS) if watch else None
    screen = _Screen() if sys.stdout.isatty() and not as_json else None
    clear_terminal = screen.hidden if screen else contextlib.nullcontext
    answers: Answers = {}
    shown_at = -math.inf

    def show() -> None:
        if as_json:
            output.show_json([_to_json(target, answers[target.name]) for target in targets])
        else:
            lines = _describe(answers, on is not None)
            if watch:
                lines.append("")
            output.show(lines)

    try:
        with contextlib.closing(query.poll(targets, timeout, every, clear_terminal)) as updates:
            for answers in updates:
                if screen:
                    heading = [f"{time.strftime('%X')}, every {formatting.duration(every)}", ""] if every else []
                    screen.draw([*heading, *_describe(answers, on is not None)])
                elif every and None not in answers.values() and time.monotonic() - shown_at >= every:
                    show()
                    shown_at = time.monotonic()
    finally:
        if screen:
            screen.clear()
    if screen or not watch:
        show()
    sys.exit(1 if all(found and found.error for found in answers.values()) else 0)


class _Screen:
    """A `_Screen` redraws the table in place on a terminal, while it is still changing."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._new_live = functools.partial(
            Live,
            console=Console(),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live = self._new_live()
        self._lines: list[str] = []

    def draw(self, lines: list[str]) -> None:
        from rich.text import Text

        self._lines = lines
        self._live.start()
        self._live.update(Text("\n".join(lines)), refresh=True)

    def clear(self) -> None:
        self._live.stop()
        self._live = self._new_live()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Take the table off the terminal for a prompt or a message, and draw it again afterwards."""
        self.clear()
        yield
        self.draw(self._lines)


def _to_json(target: Target, found: Capacity | None) -> object:
    return {"target": target.name, "kind": target.kind, **capacity.to_json(found)}


def _describe(answers: Answers, with_nodes: bool) -> list[str]:
    """Return the lines to print: the table of targets, their nodes if wanted, and errors, notes and quotas."""
    is_priced = any(found and found.is_rented for found in answers.values())
    rows = [["TARGET", "GPU", "FREE", "TOTAL", "WAITING", "PRICE/H", "STOCK"]]
    rows += [row for name, found in answers.items() for row in _rows(name, found)]
    lines = _table([row if is_priced else row[:5] for row in rows])
    answered = {name: found for name, found in answers.items() if found}
    if with_nodes:
        for found in answered.values():
            lines += _nodes(found)
    remarks = []
    for name, found in answered.items():
        remarks += [f"{name}: {output.plain(text)}" for text in filter(None, [found.error, *found.notes])]
        if found.quota is not None:
            quota_output = found.quota.expandtabs() or "its command printed nothing"
            remarks += [f"{name}: quota", *(f"  {line}" for line in output.plain(quota_output).splitlines())]
    if remarks:
        lines += ["", *remarks]
    return lines


def _rows(name: str, found: Capacity | None) -> list[list[str]]:
    """Return a target's rows of the main table, one for each type of GPU."""
    if found is None or found.error:
        return [[name, "unreachable" if found else "asking...", *[""] * 5]]
    if found.is_rented:
        return [[name, each.type or "?", "-", "-", "-", *_price_cells(each)] for each in found.gpus]
    return [
        [name, *_count_cells(each), "" if number else _number(found.waiting), "-", "-"]
        for number, each in enumerate(found.gpus or [Gpus("none", 0, 0)])
    ]


def _nodes(found: Capacity) -> list[str]:
    """Return the lines of the table of a target's nodes, or for a cloud, of its datacenters."""
    if found.is_rented:
        rows = [["DATACENTER", "GPU", "PRICE/H", "STOCK"]]
        rows += [[node.name, each.type or "?", *_price_cells(each)] for node in found.nodes for each in node.gpus]
    else:
        rows = [["NODE", "STATE", "IN", "GPU", "FREE", "TOTAL", "HELD BY"]]
        for node in found.nodes:
            rows += _node_rows([node.name, node.state, ",".join(node.groups) or "-"], node.gpus, node.holders)
        if found.holders:
            rows += _node_rows(["?", "", ""], [], found.holders)
    return ["", *_table(rows)] if len(rows) > 1 else []


def _node_rows(start: list[str], kinds: Sequence[Gpus], holders: Sequence[Holder]) -> list[list[str]]:
    """Return a node's rows: one for each type of GPU or each holder, whichever are more."""
    rows = []
    for number in range(max(len(kinds), len(holders))):
        node_cells = start if number == 0 else ["", "", ""]
        gpu_cells = _count_cells(kinds[number]) if number < len(kinds) else ["", "", ""]
        holder_cell = _holder(holders[number]) if number < len(holders) else ""
        rows.append([*node_cells, *gpu_cells, holder_cell])
    return rows


def _holder(holder: Holder) -> str:
    count = f" ({holder.gpus:g})" if holder.gpus and not holder.what.startswith("GPU ") else ""
    who = f"{holder.who}: " if holder.who else ""
    return who + holder.what + count


def _count_cells(each: Gpus) -> list[str]:
    """Return the cells GPU, FREE and TOTAL."""
    free = f"{each.least_free}+" if each.free is None and each.least_free else _number(each.free)
    return [each.type or "?", free, _number(each.total)]


def _price_cells(each: Gpus) -> list[str]:
    """Return the cells PRICE/H and STOCK."""
    return [formatting.money(each.price) if each.price else "?", each.stock or "?"]


def _number(count: int | None) -> str:
    return "?" if count is None else str(count)


def _table(rows: list[list[str]]) -> list[str]:
    return output.table([[output.one_line(cell) for cell in row] for row in rows])
