"""These functions build the command that times statements on a target, and compute statistics from its samples."""

import json
import statistics
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from ..jobs import fetch
from ..jobs.handle import JobHandle
from ..remote.jobdir import paths, payloads
from ..remote.payloads.timing import RESULT
from ..remote.system import files
from ..remote.system.errors import GpuhopError
from ..remote.system.files import Json


class Timing(NamedTuple):
    """A `Timing` holds the statistics of one statement. Times are in seconds for one call."""

    statement: str
    first: float
    median: float
    q1: float
    q3: float
    min: float
    max: float
    ratio: float  # Its median, divided by the first statement's.
    calls: int  # The number of calls in each repeat.
    samples: list[float]


def command(
    python: Sequence[str], setup: str, statements: Sequence[str], repeat: int | None, number: int | None
) -> list[str]:
    """Check the syntax of the setup and the statements, and return the argv that times them in a job."""
    _check_syntax("-s", setup)
    for position, statement in enumerate(statements, 1):
        if not statement.strip():
            raise GpuhopError(f"statement {position} is empty")
        _check_syntax(f"statement {position}", statement)
    runner = f"__import__('os').environ['GPUHOP_OUT'].rsplit('/', 2)[0] + '/{paths.RUNNER}'"
    request = {"setup": setup, "statements": statements, "repeat": repeat, "number": number}
    return [*python, "-c", payloads.boot(runner, "timing"), json.dumps(request)]


def collect(handle: JobHandle, statements: Sequence[str]) -> tuple[list[str], list[Timing]]:
    """Download a job's timings, and return the names of the GPUs that it used and each statement's statistics."""
    with tempfile.TemporaryDirectory() as folder:
        fetch.fetch(handle.store, handle.record, None, folder, is_automatic=True)
        try:
            result = files.loads(files.read_bytes(f"{folder}/{paths.OUT}/0/{RESULT}"))
        except (FileNotFoundError, ValueError):
            job_id = handle.record.id
            raise GpuhopError(f"job {job_id} ended without any timings. See: gpuhop logs {job_id}") from None
    base = statistics.median(result["statements"][0]["samples"])
    return result["devices"], [_timing(*pair, base) for pair in zip(statements, result["statements"], strict=True)]


def _timing(statement: str, row: Json, base: float) -> Timing:
    samples = row["samples"]
    q1, median, q3 = statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
    return Timing(
        statement, row["first"], median, q1, q3, min(samples), max(samples), median / base, row["calls"], samples
    )


def _check_syntax(what: str, source: str) -> None:
    try:
        compile(source, what, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise GpuhopError(f"{what} is not Python: {error.msg}, on line {error.lineno}") from None
    except ValueError as error:
        raise GpuhopError(f"{what} is not Python: {error}") from None
