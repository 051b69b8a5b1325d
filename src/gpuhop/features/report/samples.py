"""These functions read the samples of GPU use that a job's runners recorded."""

from collections.abc import Iterable

from ...jobs.handle import JobHandle
from ...model.status import Status
from ...remote.jobdir import paths
from ...remote.jobdir.journal import JournalParser
from . import usage


def shard_prefix(handle: JobHandle, start: str) -> str:
    """Return "shard N " for a job with several shards, or else "". Each shard has a GPU 0 of its own."""
    return f"shard {paths.parse_start(start)[0]} " if handle.job.shards > 1 else ""


def readings(handle: JobHandle, status: Status) -> list[usage.Reading]:
    """Return the readings of all of a job's starts, or none while the job is in a stage."""
    if status.stage:
        return []
    found = []
    logs = handle.store.read_all([(paths.usage(start), 0) for start in status.starts])
    for start, chunks in zip(status.starts, logs, strict=True):
        found += parse(handle, start, chunks)
    return found


def parse(handle: JobHandle, start: str, chunks: Iterable[bytes]) -> list[usage.Reading]:
    """Return the readings in the usage log of one start."""
    return usage.parse(JournalParser().feed(b"".join(chunks)), start, shard_prefix(handle, start))


def assess(handle: JobHandle, status: Status, found: list[usage.Reading] | None = None) -> usage.Usage | None:
    """Summarise a job's GPU use, from `found` if its readings have been read already."""
    if found is None:
        found = readings(handle, status)
    if not found:
        return None
    cost = None if status.cost is None else status.cost - sum(stage.cost or 0 for stage in status.stages)
    return usage.assess(found, paths.newest_starts(status.starts), handle.job, handle.settings(status), cost)
