"""This module follows a `map` job, and yields its results."""

import contextlib
from collections.abc import Generator
from typing import Any

from ..features.map.results import Collector
from ..ui.progress_line import ProgressLine
from .context import as_a_command, open_job
from .status import failure


def follow_results(job_id: str, ordered: bool, return_exceptions: bool, progress: bool) -> Generator[Any, None, None]:
    """Yield each call's result. A call's exception is raised, or with `return_exceptions` yielded."""
    with open_job(job_id) as handle:
        view = ProgressLine(handle, progress)
        collector = Collector(handle, ordered, view)
    outcomes, job_failure = collector.collect(), None
    with contextlib.closing(view):
        while True:
            with as_a_command():
                outcome = next(outcomes, None)
            if outcome is None:
                return
            error = outcome.error
            if outcome.is_unfinished:
                if job_failure is None:
                    job_failure = failure(handle, view.status)
                error = job_failure
            # If the job failed before it ran any call, raise that even with `return_exceptions`.
            is_yielded = return_exceptions and (error is not job_failure or any(handle.progress.ledger.attempts))
            if error is not None and not is_yielded:
                raise error
            yield outcome.value if error is None else error
