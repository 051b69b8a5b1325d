"""These functions collect the data that `report` shows about a job."""

import contextlib
import shlex
import time
from collections.abc import Callable, Iterable, Iterator

from ...jobs.handle import JobHandle
from ...model.parsers import show_size
from ...model.status import Status
from ...remote.host import metrics
from ...remote.jobdir import paths
from ...remote.jobdir.journal import JournalParser
from ...remote.system import formatting
from ...remote.system.errors import GpuhopError
from ..why import job
from . import job_page, samples, usage
from .sweep import Row, Sweep

_BYTES_IN_ALL = 64 << 20
_MIN_BYTES, _MAX_BYTES = 16 << 10, 8 << 20  # The bounds on how much of one log is read.
_BYTES_OF_A_CURVE = 1 << 20
_FAULTS_SHOWN = 3
_ROUNDING_SECONDS = 0.002  # Without it, a task could seem to overlap the next.


def rows(handle: JobHandle, status: Status, whole_logs: bool, warn: Callable[[str], None]) -> list[Row]:
    """Return a row for each task, with the last values of its metrics. `status` must be the handle's latest."""
    ledger, now = handle.progress.ledger, time.time()
    found = []
    for number in range(ledger.total):
        task, state = handle.tasks[number], ledger.status(number, now)
        if state.state == "running" and status.has_ended:
            state = state._replace(state="interrupted", seconds=None)
        elif state.state == "succeeded" and not status.tasks.succeeded:  # The scheduler has overruled it.
            state = state._replace(state="failed")
        found.append(Row(state, task.parameters, task.line or shlex.join(task.argv), {}))
    started = [row for row in found if row.status.attempts or row.status.state == "succeeded"]
    if started and handle.store.is_mirror:
        _fetch_metrics_files(handle, status, warn)
    max_bytes = None if whole_logs else min(max(_BYTES_IN_ALL // (len(started) or 1), _MIN_BYTES), _MAX_BYTES)
    answers = list(handle.store.iterate(metrics.last_values, _last_attempts(started), max_bytes))
    for row, answer in zip(started, answers, strict=True):
        row.metrics.update(answer.metrics)
    faults = [answer.fault for answer in answers if answer.fault]
    for fault in faults[:_FAULTS_SHOWN]:
        warn(fault)
    if len(faults) > _FAULTS_SHOWN:
        warn(f"and {formatting.count(len(faults) - _FAULTS_SHOWN, 'more file')} could not be read")
    if max_bytes and (partial := sum(answer.is_partial for answer in answers)):
        warn(
            f"of {formatting.count(partial, 'log')} over {show_size(max_bytes)}, only the end and samples of the rest "
            "were read, so a metric that is seldom printed may be missing or old. --whole-logs reads all"
        )
    return found


def for_page(
    handle: JobHandle, status: Status, sweep: Sweep, whole_logs: bool, warnings: list[str]
) -> job_page.PageData:
    """Collect what the HTML page needs beyond the table: metric histories, GPU use, attempts and failures."""
    names = job_page.drawn_metrics(sweep, metrics.COUNTERS)
    max_bytes = None if whole_logs else _BYTES_OF_A_CURVE
    drawn = _last_attempts(job_page.drawn_rows(sweep))
    curves = handle.store.iterate(metrics.histories, drawn, names, max_bytes)
    histories = {task: curve for (task, _), curve in zip(drawn, curves, strict=True)}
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
    return job_page.PageData(status, sweep, use, readings, attempts, histories, causes, warnings)


def _last_attempts(chosen: Iterable[Row]) -> list[tuple[int, int]]:
    return [(row.status.task, row.status.attempts - 1) for row in chosen]


def _fetch_metrics_files(handle: JobHandle, status: Status, warn: Callable[[str], None]) -> None:
    """Download the tasks' metrics files to the mirror, which gets a pod's logs as they grow but outputs on request."""
    try:
        handle.store.gather(None if status.has_ended else [f"{paths.OUT}/*/{metrics.FILE}"])
    except GpuhopError as error:
        warn(f"the tasks' {metrics.FILE} files may be missing: {error}")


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
