"""The state of many jobs, with one query for each target."""

from collections.abc import Sequence

from .. import backends
from ..model.status import Record, Status, unknown
from ..model.target import Target
from ..remote.jobdir import shard_state
from ..remote.system import files
from ..remote.system.errors import GpuhopError
from . import records, stages


def statuses(wanted: Sequence[Record], may_prompt: bool = True) -> list[Status]:
    """Ask each target afresh, since another client may have resumed a job. The order is that of `wanted`.

    Unless `may_prompt`, no password is asked for a target whose jobs had all ended when they were last seen.
    """
    found: dict[str, Status] = {}
    by_target: dict[str, list[Record]] = {}
    for record in wanted:
        by_target.setdefault(repr(record.target), []).append(record)
    for group in by_target.values():
        try:
            if not may_prompt and all(record.ending for record in group):
                backends.connect(group[0].target).transport.forbid_prompts()
            for status in stages.statuses(group):
                found[status.record.id] = status
                records.remember(status)
        except GpuhopError as error:
            found.update({record.id: unreachable(record, error) for record in group})
    return [found[record.id] for record in wanted]


def unreachable(record: Record, error: GpuhopError) -> Status:
    if not record.ending:
        return unknown(record, " ".join(str(error).splitlines()))._replace(is_unreadable=True)
    status = records.recall(record)
    remark = f"as last seen: {record.target.name} cannot be reached"
    return status._replace(reason=f"{status.reason} ({remark})" if status.reason else remark, is_unreadable=True)


def adopt(target: Target, known: Sequence[Record]) -> None:
    """Make records of the jobs that another client submitted to the target."""
    backend = backends.connect(target)
    transport, ids = backend.transport, [record.id for record in known]
    for job in [] if backend.is_mirrored else transport.call(shard_state.list_jobs, transport.root(), ids):
        if job["target_kind"] == target.kind and str(job["id"]).isalnum():
            records.save(files.known_fields(Record, {**job, "target": target}))
