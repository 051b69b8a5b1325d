"""Show what a job may cost, and ask before spending."""

import sys
from collections.abc import Sequence

import click

from ..jobs.plan import PlannedStage
from ..remote.system import formatting
from ..remote.system.errors import GpuhopError
from . import output

_TOO_SHORT_SECONDS = 300.0


def rows(planned: Sequence[PlannedStage]) -> list[tuple[str, str]]:
    """Return the labelled rows that say what a paid job rents, its price and its spending limit."""
    from ..jobs.budget import paid_seconds

    *stages, own = (stage.plan for stage in planned)
    settings, shards = own.submission.settings, len(own.submission.shards or range(planned[-1].job.shards))
    found = []
    for plan in stages:
        share = formatting.money(plan.submission.settings.budget or 0)
        found.append((plan.submission.settings.stage or "", f"{plan.description}; {_hourly(plan.rate)}, up to {share}"))
    found += [("machine", own.description), ("image", own.container or ""), ("price", _hourly(own.rate * shards))]
    seconds = paid_seconds(own)
    if settings.max_cost:
        source = "--max-cost"
    elif settings.time and not settings.requeue:
        source = "-t"
    else:
        source = "default"
    most = seconds + 3600 * sum(plan.submission.settings.budget or 0 for plan in stages) / own.rate / shards
    buys = f"buys {_minutes(most)} of that machine, from its start to its end"
    if stages:
        buys += f", less what the stages use, which leaves at least {_minutes(seconds)}"
    found.append(("limit", f"{formatting.money(settings.cost_limit or 0)} in all, by {source}. It {buys}"))
    if seconds < max(settings.time or 0, _TOO_SHORT_SECONDS):
        short = (
            "less than -t asks for" if settings.time and seconds < settings.time else "little more than a start takes"
        )
        found.append(("warning", f"that is {short}. --max-cost raises the limit"))
    if settings.idle_stop:
        found.append(("idle-stop", formatting.duration(settings.idle_stop)))
    return [*found, *own.cost_lines]


def confirm_plan(planned: Sequence[PlannedStage], yes: bool) -> None:
    """Show what a job may cost, if anything, and raise unless the user agrees."""
    if planned[-1].plan.rate:
        agree(f"the plan on {planned[-1].record.target.name}:", rows(planned), yes)


def agree(heading: str, price_rows: Sequence[tuple[str, str]], yes: bool) -> None:
    """Print a heading and labelled rows, and raise unless the user agrees to spend the money, or `yes` is set."""
    output.say("\n".join([heading, *(f"  {name + ':':<11}{value}" for name, value in price_rows)]))
    if yes:
        return
    if not sys.stdin.isatty():
        raise GpuhopError(
            "this spends money, and there is no terminal to ask on. Nothing was rented. "
            "Add -y to go ahead, or in Python, yes=True"
        )
    if not click.confirm("Go ahead?", err=True):
        raise GpuhopError("nothing was rented")


def _minutes(seconds: float) -> str:
    return f"{seconds / 60:,.0f} minutes" if seconds >= 120 else formatting.duration(seconds)


def _hourly(rate: float) -> str:
    return f"{formatting.money(rate)} an hour"
