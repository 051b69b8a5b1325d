"""This module implements `--after` on the client: it finds the jobs to wait for, and refuses what cannot wait."""

import os
from collections.abc import Sequence

from ...backends import kinds
from ...backends.base import Backend
from ...model.capabilities import Can
from ...model.status import Record, Status
from ...remote.jobdir.dependencies import Dependency
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from .. import query, records


def find(typed: Sequence[str]) -> list[Record]:
    """Return the records of the jobs that --after names, each once."""
    try:
        return list({record.id: record for record in map(records.find, typed)}.values())
    except GpuhopError as error:
        raise GpuhopError(f"--after: {error}") from None


def for_new_job(wanted: Sequence[Record], record: Record, backend: Backend) -> list[Json]:
    """Return the dependencies of a first submission: those of the jobs that have not succeeded yet."""
    return [_dependency(status, record, backend) for status in _not_succeeded(wanted)]


def for_resume(former: Sequence[Dependency], record: Record, backend: Backend, force: bool) -> list[Json]:
    """Return the dependencies of a job that has yet to start. With `force`, those that have failed are left out."""
    by_id = {each.id: each for each in records.newest_first()}
    known = [by_id[each.id] for each in former if each.id in by_id]
    if (gone := [each for each in former if each.id not in by_id]) and not force:
        raise GpuhopError(
            f"job {record.id} waits for {gone[0]}, which has been removed, or is not known to this client. "
            f"To start without it: gpuhop resume {record.id} --force"
        )
    statuses = _not_succeeded(known)
    if (failed := [status for status in statuses if status.has_ended]) and not force:
        first = failed[0].record.id
        raise GpuhopError(
            f"job {record.id} waits for job {first}, which has ended as {failed[0].state}. Resume that first: "
            f"gpuhop resume -d {first}\nTo start without it: gpuhop resume {record.id} --force"
        )
    return [_dependency(status, record, backend) for status in statuses if not status.has_ended]


def _not_succeeded(wanted: Sequence[Record]) -> list[Status]:
    return [status for status in query.statuses(wanted) if status.state != "succeeded"]


def _dependency(status: Status, record: Record, backend: Backend) -> Json:
    """Return a job as a dependency, or refuse it if only a client could wait for it."""
    other = status.record
    if status.is_unreadable or not status.shards:
        raise GpuhopError(f"--after: the state of job {other.id} cannot be read: {status.reason}")
    why = None
    if _place(other) != _place(record):
        why = f"it is on {other.target.name}, and {record.target.name} cannot see it"
    elif Can.CHAINS not in backend.kind.capabilities:
        cost = "cost money" if backend.kind.charges else "hold its GPUs"
        why = f"on {record.target.name} a pod that waits would {cost}"
    elif not status.submission and not status.has_ended:
        why = "it has yet to be submitted, which only a client can do"
    if why and status.has_ended:
        raise GpuhopError(f"--after: job {other.id} has ended as {status.state}, so this one would never start")
    if why:
        raise GpuhopError(
            f"--after cannot wait for job {other.id}: {why}. "
            f"Let this machine wait: gpuhop wait {other.id} && gpuhop ..."
        )
    return Dependency(other.id, other.name, status.submission)._asdict()


def _place(record: Record) -> object:
    """Return something that is equal for jobs that share a folder of jobs and a scheduler."""
    settings, scheduler = record.target.settings, kinds.of(record.target).scheduler
    return os.path.dirname(record.folder), scheduler, settings.get("host"), settings.get("cluster")
