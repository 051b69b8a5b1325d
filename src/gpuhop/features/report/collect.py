"""These functions collect the data that `report` shows about a job."""

import contextlib
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...jobs import metrics
from ...jobs.handle import JobHandle
from ...model.parsers import show_size
from ...model.status import Status
from ...remote.host.metrics import History
from ...remote.jobdir import paths
from ...remote.jobdir.journal import JournalParser
from ...remote.metrics import logger_files
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from ..why import job
from . import job_page, samples, usage
from .rows import Row

_BYTES_IN_ALL = 64 << 20
_MIN_BYTES, _MAX_BYTES = 16 << 10, 8 << 20  # The bounds on how much of one log is read.
_BYTES_OF_A_CURVE = 1 << 20
_FAULTS_SHOWN = 3
_ROUNDING_SECONDS = 0.002  # Without it, a task could seem to overlap the next.

Warn = Callable[[str], None]


class Reading(NamedTuple):
    """This says how the user wants logs to be read."""

    whole_logs: bool = False
    patterns: Sequence[str] = ()
    extremes: Mapping[str, tuple[str, str]] = {}  # By the name of its column: "min" or "max", and a metric.


def rows(handle: JobHandle, status: Status, reading: Reading, label: str, warn: Warn) -> list[Row]:
    """Return a row for each task, with `label` as its job. `status` must be the handle's latest."""
    found = [row_of(handle, status, task, label) for task in range(handle.progress.ledger.total)]
    started = [row.status.task for row in found if row.status.attempts or row.has_succeeded]
    if started and handle.store.is_mirror:
        _fetch_logger_files(handle, status, warn)
    share = min(max(_BYTES_IN_ALL // (len(started) or 1), _MIN_BYTES), _MAX_BYTES)
    # The best epoch may be anywhere in a log.
    query = metrics.query(handle, status, None if reading.whole_logs or reading.extremes else share, reading.patterns)
    query = query._replace(curves=list({name for _, name in reading.extremes.values()}))
    faults: list[str] = []
    partial = 0
    for task, answer in zip(started, metrics.read(handle, started, query), strict=True):
        found[task] = found[task]._replace(metrics=answer.metrics, aliases=answer.aliases)
        for column, (which, name) in reading.extremes.items():
            if history := answer.histories.get(name):
                answer.metrics[column] = history.lowest if which == "min" else history.highest
        faults += filter(None, [answer.fault])
        partial += answer.is_partial
    for fault in faults[:_FAULTS_SHOWN]:
        warn(fault)
    if len(faults) > _FAULTS_SHOWN:
        warn(f"and {formatting.count(len(faults) - _FAULTS_SHOWN, 'more file')} could not be read")
    if partial:
        warn(
            f"of {formatting.count(partial, 'log')} over {show_size(share)}, only the end and samples of the rest "
            "were read, so a metric that is seldom printed may be missing or old. --whole-logs reads all"
        )
    return found


def row_of(handle: JobHandle, status: Status, number: int, label: str = "") -> Row:
    """Return a task's row, with no metrics yet."""
    task, state = handle.tasks[number], handle.progress.ledger.status(number, time.time())
    if state.state == "running" and status.has_ended:
        state = state._replace(state="interrupted", seconds=None)
    elif state.state == "succeeded" and not status.tasks.succeeded:  # The scheduler has overruled it.
        state = state._replace(state="failed")
    return Row(state, task.parameters, task.line or shlex.join(task.argv), {}, job=label)


def curves(
    handle: JobHandle, status: Status, drawn: Sequence[Row], names: Sequence[str], reading: Reading
) -> dict[tuple[str, int], dict[str, History]]:
    """Return the histories of those metrics, for those rows of one job, by job and task."""
    query = metrics.query(handle, status, None if reading.whole_logs else _BYTES_OF_A_CURVE, reading.patterns)
    found = metrics.read(
        handle, [row.status.task for row in drawn], query._replace(curves=list(names), with_points=True)
    )
    return {(row.job, row.status.task): each.histories for row, each in zip(drawn, found, strict=True)}


def activity(handle: JobHandle, status: Status) -> job_page.Activity:
    """Collect what the page of a single job shows beyond its results: GPU use, attempts and failures."""
    readings: list[usage.Reading] = []
    attempts: list[job_page.Attempt] = []
    parts = [(name, 0) for start in status.starts for name in (paths.usage(start), paths.journal(start))]
    contents = handle.store.read_all(parts)
    for start in status.starts:
        usage_log = next(contents)
        of_start = [] if status.stage else samples.parse(handle, start, usage_log)
        readings += of_start
        attempts += _attempts(handle, status, start, next(contents), of_start[-1].time if of_start else 0)
    next(contents, None)  # A reply that is not read to its end can cost a new session.
    causes = []
    if status.tasks.failed or (status.has_ended and status.state != "succeeded"):
        found = job.as_json(handle, status)
        causes = found.get("groups", [found])
    use = samples.assess(handle, status, readings)
    return job_page.Activity(status, use, readings, attempts, causes)


def _fetch_logger_files(handle: JobHandle, status: Status, warn: Warn) -> None:
    """Download the tasks' logger files to the mirror, which gets a pod's logs as they grow but outputs on request."""
    try:
        handle.store.gather(None if status.has_ended else [f"{paths.OUT}/*/{glob}" for glob in logger_files.GLOBS])
    except GpuhopError as error:
        warn(f"the files that the tasks' loggers wrote may be missing: {error}")


def _attempts(
    handle: JobHandle, status: Status, start: str, journal: Iterable[bytes], latest: float
) -> Iterator[job_page.Attempt]:
    """Yield the attempts in the journal of one start.

    `latest` is a time at which the start was alive. If it has died, its unfinished attempts end at the last such time.
    """
    parser, prefix = JournalParser(), samples.shard_prefix(handle, start)
    running: dict[int, job_page.Attempt] = {}
    for event in (event for chunk in journal for event in parser.feed(chunk)):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if event["event"] == "started":
                began = float(event["time"])
                latest = max(latest, began)
                running[event["task"]] = job_page.Attempt(event["task"], start, prefix + event["place"], began, 0, "")
            elif event["event"] == "ended":
                attempt = running.pop(event["task"])
                ended = attempt.began + max(event["seconds"] - _ROUNDING_SECONDS, 0)
                latest = max(latest, ended)
                yield attempt._replace(ended=ended, outcome=str(event["outcome"]))
    is_live = status.state == "running" and start in paths.newest_starts(status.starts)
    ended, outcome = (max(time.time(), latest), "running") if is_live else (latest, "interrupted")
    yield from (attempt._replace(ended=ended, outcome=outcome) for attempt in running.values())
