"""This module defines the commands `ls` and `status`."""

import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import click

from ... import backends
from ...backends import kinds
from ...jobs import records
from ...jobs.query import adopt, statuses
from ...model.status import Status
from ...remote.jobdir import journal
from ...remote.system import formatting
from ...transport import Unreachable
from ...ui import output
from ..arguments import complete_from_config, job_argument, json_option

if TYPE_CHECKING:
    from ...features.report.standings import Standings
    from ...jobs.handle import JobHandle

_JOBS_ON_A_TERMINAL = 20
_TASKS_SHOWN = 50
_TASKS_PER_PAGE = 2000
_STATES_BY_PRIORITY = (
    *journal.FAILURES,
    journal.RUNNING,
    journal.INTERRUPTED,
    journal.PENDING,
    journal.SUCCEEDED,
    journal.PRUNED,
    journal.CANCELLED,
)


@click.command()
@click.option("-a", "--all", "everything", is_flag=True, help="On a terminal, list old finished jobs too.")
@click.option(
    "--on",
    metavar="TARGET",
    help="Only this target, with the jobs that another client submitted there.",
    shell_complete=complete_from_config("targets"),
)
@json_option
def ls(everything: bool, on: str | None, as_json: bool) -> None:
    """List jobs, newest first. A terminal gets the newest 20, and all that have not ended.

    \b
    Example:
      gpuhop ls --json | jq -r '.[] | select(.state == "failed") | .id'
    """
    found = statuses(records.newest_first(output.warn), may_prompt=False) if on is None else _jobs_on(on)
    if as_json:
        output.show_json([status.to_json() for status in found])
        return
    if not found:
        output.say("there are no jobs yet. Start one with `gpuhop run -- COMMAND`")
        return
    shown = found
    if sys.stdout.isatty() and not everything:
        shown = [status for at, status in enumerate(found) if at < _JOBS_ON_A_TERMINAL or not status.has_ended]
    header = ("ID", "NAME", "TARGET", "STATE", "TASKS", "TIME", "COST", "SUBMITTED", "REASON")
    rows = [header, *map(_job_row, shown)]
    is_free = all(status.cost is None for status in shown)
    output.show(output.table([row[:6] + row[7:] for row in rows] if is_free else rows))
    if rate := sum(status.rate for status in found):
        output.show([f"running now: {formatting.money(rate)} an hour"])
    if len(shown) < len(found):
        output.say(f"{formatting.count(len(found) - len(shown), 'older job')} not shown; --all lists them")


def _jobs_on(name: str) -> list[Status]:
    """Return the statuses of a target's jobs, after adopting those that other clients submitted there."""
    known = records.newest_first(output.warn)
    targets = backends.load_config()
    if name in targets.targets or not any(record.target.name == name for record in known):
        try:
            adopt(targets.target(name), known)
        except Unreachable as error:
            output.warn(str(error))
    return statuses([record for record in records.newest_first() if record.target.name == name])


def _job_row(status: Status) -> tuple[str, ...]:
    record = status.record
    return (
        record.id,
        record.name,
        record.target.name,
        status.state,
        f"{status.tasks.succeeded}/{status.tasks.total}",
        _time(status.seconds),
        "-" if status.cost is None else f"${status.cost:,.2f}",
        time.strftime("%b %d %H:%M", time.localtime(record.created)),
        output.one_line(status.reason or ""),
    )


@click.command()
@job_argument()
@click.option("-a", "--all", "everything", is_flag=True, help="List every task; with --json, as task_list.")
@click.option("--state", type=click.Choice(journal.TASK_STATES), help="List every task in this state.")
@json_option
def status(job: str | None, everything: bool, state: str | None, as_json: bool) -> None:
    """Show JOB, by default the latest, and its tasks. Of a large sweep, failed and running tasks come first.

    \b
    Examples:
      gpuhop status
      gpuhop status train --state failed
    """
    from ...jobs.handle import JobHandle

    handle = JobHandle(records.find(job))
    current = handle.status_or_unknown()
    wants_all = everything or state is not None
    if as_json and not (wants_all and current.shards):
        output.show_json(current.to_json())
        return
    from ...features.report.standings import Standings

    standings = Standings(handle)
    if current.starts and (current.tasks.running or not as_json):
        standings.update(current)
    if as_json:
        _show_json_with_tasks(handle, current, standings, _choose_tasks(handle, wants_all, state))
    else:
        output.show(_heading(handle, current, standings))
        if current.shards:
            output.show(_task_lines(handle, standings, _choose_tasks(handle, wants_all, state)))
            if not wants_all and handle.record.total > _TASKS_SHOWN:
                rest = handle.record.total - _TASKS_SHOWN
                output.show([f"and {rest:,} more; --all lists every task, and --state failed those that failed"])


def _heading(handle: "JobHandle", status: Status, standings: "Standings") -> list[str]:
    """Return the lines that describe the job as a whole, above its tasks."""
    from ...ui.summary import gpu_use, notification_problems, packing_found

    record = status.record
    rows = [
        ("job:", f"{record.id} ({record.name}) on {record.target.name}"),
        ("state:", status.state + (f": {output.one_line(status.reason)}" if status.reason else "")),
        ("tasks:", status.tasks.describe()),
        ("time:", _time(status.seconds)),
        ("folder:", record.folder),
    ]
    id_label = kinds.of(record.target).id_label
    if status.native_id and id_label:
        rows.insert(1, (f"{id_label}:", status.native_id))
    if status.cost is not None:
        so_far = f" so far, at {formatting.money(status.rate)} an hour" if status.rate else ""
        rows.insert(-1, ("cost:", formatting.money(status.cost) + so_far))
    if best := standings.describe_best():
        rows.insert(-1, ("best:", output.one_line(best)))
    for line in packing_found(handle, status):
        rows.insert(-1, ("auto:", line))
    if use := gpu_use(handle, status):
        rows.insert(-1, ("gpus:", use.in_brief()))
    for stage in status.stages:
        if stage.submission:
            reason = f": {output.one_line(stage.reason)}" if stage.reason else ""
            rows.insert(-1, (f"{stage.record.name}:", stage.state + reason))
    if status.state == "lost" and status.starts and not kinds.of(record.target).has_queue:
        rows.append(("note:", "interrupted tasks may still be running; `resume`, `cancel` and `rm` end them"))
    rows += [
        ("note:", output.one_line(problem))
        for problem in [*standings.problems(), *notification_problems(handle, status)]
    ]
    return [f"{name:<9}{value}" for name, value in rows] + [""]


def _choose_tasks(handle: "JobHandle", wants_all: bool, state: str | None) -> Iterable[int]:
    """Return the numbers of the tasks to list: those in `state`, or all, or a sample that favours failures."""
    ledger = handle.progress.ledger
    if state:
        # As in the counts, a task that timed out or ran out of memory has failed.
        codes = journal.FAILURES if state == "failed" else (journal.TASK_STATES.index(state),)
        return (task for task, code in enumerate(ledger.states) if code in codes)
    if wants_all:
        return range(ledger.total)
    by_state = [list(itertools.islice(ledger.tasks_in(code), _TASKS_SHOWN)) for code in _STATES_BY_PRIORITY]
    # A few of each state, so that a thousand failures do not hide what is running.
    ranked = [task for tasks in by_state for task in tasks[:8]] + [task for tasks in by_state for task in tasks[8:]]
    return sorted(ranked[:_TASKS_SHOWN])


def _task_lines(handle: "JobHandle", standings: "Standings", numbers: Iterable[int]) -> Iterator[str]:
    """Yield the table of these tasks page by page, each page with its own header."""
    header = (
        "TASK",
        "STATE",
        "GPU",
        "TIME",
        "ATTEMPTS",
        "EXIT",
        "PROGRESS",
        "PARAMETERS" if _has_parameters(handle) else "COMMAND",
    )
    remaining, now = iter(numbers), time.time()
    while page := list(itertools.islice(remaining, _TASKS_PER_PAGE)):
        rows: list[tuple[str, ...]] = [header]
        for number in page:
            task = handle.progress.ledger.status(number, now)
            code = "-" if task.exit_code is None else str(task.exit_code)
            label = output.shorten(output.task_label(handle.tasks[number]), 200)
            rows.append(
                (
                    str(number),
                    task.state,
                    task.place.replace("GPU ", "") if "GPU " in task.place or " slot" in task.place else "-",
                    _time(task.seconds),
                    str(task.attempts),
                    code,
                    output.one_line(standings.progress(number)),
                    label,
                )
            )
        has_progress = any(row[-2] for row in rows[1:])
        yield from output.table(rows if has_progress else [(*row[:-2], row[-1]) for row in rows])


def _show_json_with_tasks(handle: "JobHandle", status: Status, standings: "Standings", numbers: Iterable[int]) -> None:
    """Print the status as JSON with a `task_list`, one task at a time, since there may be millions."""
    import json

    sys.stdout.write(json.dumps(status.to_json())[:-1] + ', "task_list": [')
    now = time.time()
    for position, number in enumerate(numbers):
        task, definition = handle.progress.ledger.status(number, now), handle.tasks[number]
        entry = {
            **task._asdict(),
            "gpus": task.gpus,
            "parameters": definition.parameters,
            "argv": definition.argv,
            "progress": standings.progress_as_json(number),
        }
        del entry["place"]
        sys.stdout.write((", " if position else "") + json.dumps(entry))
    sys.stdout.write("]}\n")


def _has_parameters(handle: "JobHandle") -> bool:
    return bool(handle.job.tasks.get("axes") or handle.job.tasks.get("columns"))


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else formatting.duration(seconds)
