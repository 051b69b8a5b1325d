"""These functions return the state of many jobs, with one query for each target."""

from collections.abc import Sequence

from .. import backends
from ..model.status import Record, Status, unknown
from ..model.target import Target
from ..remote.jobdir import paths, shard_state
from ..remote.system import formatting
from ..remote.system.errors import GpuhopError
from . import records, stages


def statuses(wanted: Sequence[Record], may_prompt: bool = True) -> list[Status]:
    """Ask each target afresh, since another client may have resumed a job. The order is that of `wanted`.

    Unless `may_prompt`, no password is asked for a host whose jobs had all ended when they were last seen.
    """
    found: dict[str, Status] = {}
    groups = _by_target(wanted)
    hosts_with_live_jobs = {record.target.settings.get("host") for record in wanted if not record.ending}

    def ask(target: Target) -> None:
        group = groups[repr(target)]
        try:
            if not may_prompt and target.settings.get("host") not in hosts_with_live_jobs:
                backends.connect(target).transport.forbid_prompts()
            for status in reconcile(group):
                found[status.record.id] = status
                records.remember(status)
        except GpuhopError as error:
            found.update({record.id: unreachable(record, error) for record in group})

    targets = [group[0].target for group in groups.values()]
    if len(targets) > 1:
        from ..transport import parallel

        parallel.for_each(targets, ask)
    elif targets:
        ask(targets[0])
    return [found[record.id] for record in wanted]


def reconcile(wanted: Sequence[Record], is_polling: bool = False) -> list[Status]:
    """Return the status of jobs on one target, after doing for them what only a client can.

    Every status that a command shows comes from here. See `Backend.reconcile`.
    """
    with_stages = []
    for record in wanted:
        with_stages += [*(stages.record_of(record, stage) for stage in record.stages), record]
    found: dict[str, Status] = {}
    for group in _by_target(with_stages).values():  # A stage may run on the target's login node.
        for status in backends.connect(group[0].target).reconcile(group, is_polling):
            found[status.record.id] = status
    result = []
    for record in wanted:
        before = [found[paths.stage(record.id, stage)] for stage in record.stages]
        _cancel_after_failed_stage(found[record.id], before)
        result.append(_with_stages(found[record.id], before))
        # A client that follows the job first gives a late result the time to show.
        if result[-1].must_notify and not is_polling:
            from . import notify

            notify.announce_if_due(result[-1])
    return result


def unreachable(record: Record, error: GpuhopError) -> Status:
    """Return the status of a job whose target cannot be reached: its last known ending, or else "unknown"."""
    if not record.ending:
        return unknown(record, " ".join(str(error).splitlines()))._replace(is_unreadable=True)
    status = records.recall(record)
    remark = f"as last seen: {record.target.name} cannot be reached"
    return status._replace(reason=f"{status.reason} ({remark})" if status.reason else remark, is_unreadable=True)


def adopt(target: Target, known: Sequence[Record]) -> None:
    """Make records of the jobs that another client submitted to the target."""
    backend = backends.connect(target)
    if backend.kind.is_mirrored:
        return
    root, target = backend.transport.root(), backend.pinned()
    for job in backend.transport.call(shard_state.list_jobs, root, [record.id for record in known]):
        if backend.can_adopt(job) and job.id.isalnum():
            folder = f"{root}/jobs/{job.id}"
            record = Record(job.id, job.name, job.kind, job.created, job.total, folder, target)
            records.save(record._replace(stages=job.stages, login_stages=job.login_stages))


def _by_target(wanted: Sequence[Record]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in wanted:
        groups.setdefault(repr(record.target), []).append(record)
    return groups


def _with_stages(own: Status, before: list[Status]) -> Status:
    """Return a job's status combined with those of its stages. The first that has not passed gives the state."""
    if not before or not own.shards:
        return own
    parts = [*before, own]
    costs = [part.cost for part in parts if part.cost is not None]
    status = own._replace(
        stages=tuple(before),
        cost=sum(costs) if costs else None,
        rate=sum(part.rate for part in parts),
        committed=sum(part.committed for part in parts),
        updated=max(part.updated for part in parts),
    )
    position = _first_not_passed(before)
    current = parts[position]
    name = None if current is own else current.record.name
    if position and not current.submission and current.shards and current.state != "cancelled":
        reason = f"its {before[position - 1].record.name} stage has passed. To go on: gpuhop resume {own.record.id}"
        every = tuple(range(len(own.shards)))
        return status._replace(
            state="queued", reason=reason, cause=None, stage=name, needs_submit=every, is_final=False
        )
    if current is own:
        return status
    how = formatting.ENDINGS.get(current.state, current.state) if current.has_ended else f"is {current.state}"
    reason = f"its {name} stage {how}: {current.reason}" if current.reason else f"its {name} stage {how}"
    return status._replace(
        state=current.state,
        reason=current.reason if current.state == "cancelled" else reason,
        cause=current.cause,
        exit_code=current.exit_code,
        native_id=own.native_id or current.native_id,
        stage=name,
        seconds=current.seconds,
        is_final=current.is_final,
        is_unreadable=current.is_unreadable,
        is_elsewhere=current.is_elsewhere,
    )


def _cancel_after_failed_stage(own: Status, before: list[Status]) -> None:
    """Cancel what still waits for a stage that has ended without passing."""
    position = _first_not_passed(before)
    if own.shards and position < len(before) and before[position].has_ended:
        for later in reversed([*before[position + 1 :], own]):
            if later.submission and not later.has_ended:
                backends.connect(later.record.target).cancel(later, 0.0)


def _first_not_passed(before: list[Status]) -> int:
    """Return the index of the first stage that has not succeeded, or the number of stages."""
    return next((number for number, stage in enumerate(before) if stage.state != "succeeded"), len(before))
