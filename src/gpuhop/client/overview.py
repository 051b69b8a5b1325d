"""The state of many jobs, with one query for each target."""

from collections.abc import Sequence

from .. import backends
from ..formats import files
from ..formats.errors import GpuhopError
from ..host import survey
from ..model.status import Record, Status, unknown
from ..model.target import Target
from . import records, stages


def statuses(wanted: Sequence[Record], afresh: bool = True) -> list[Status]:
    """In the order given. Unless `afresh`, a target whose jobs are known to have ended is left in peace."""
    found: dict[str, Status] = {}
    by_target: dict[str, list[Record]] = {}
    for record in wanted:
        if record.ending and not afresh:
            found[record.id] = records.recall(record)
        else:
            by_target.setdefault(repr(record.target), []).append(record)
    for group in by_target.values():
        try:
            for status in stages.statuses(group):
                found[status.record.id] = status
                records.remember(status)
        except GpuhopError as error:
            found.update({record.id: unreachable(record, error) for record in group})
    return [found[record.id] for record in wanted]


def unreachable(record: Record, error: GpuhopError) -> Status:
    status = records.recall(record) if record.ending else unknown(record, " ".join(str(error).splitlines()))
    return status._replace(is_unreadable=True)


def adopt(target: Target, known: Sequence[Record]) -> None:
    """Make records of the jobs that another client submitted to the target."""
    backend = backends.connect(target)
    transport, ids = backend.transport, [record.id for record in known]
    for job in [] if backend.is_mirrored else transport.call(survey.list_jobs, transport.root(), ids):
        if job["target_kind"] == target.kind and str(job["id"]).isalnum():
            records.save(files.known_fields(Record, {**job, "target": target}))
