"""These functions plan and submit the tasks of a job that did not succeed."""

from collections.abc import Sequence

from ...model import grid
from ...model.options import OPTIONS, Options, check_capabilities, to_settings
from ...model.status import Status, unknown
from ...remote.jobdir import calls, dependencies, paths, placeholders, submissions
from ...remote.jobdir.journal import DONE, FAILURES
from ...remote.jobdir.spec import Settings, Submission, parse_submission, unknown_to_runner
from ...remote.system.errors import GpuhopError
from .. import launch, notify, records, stages
from ..handle import JobHandle
from ..plan import PlannedStage, Warn, plan_stages, read_secrets
from . import after

NOT_SETTINGS = {"detach", "yes", "json"}


def plan_resume(
    handle: JobHandle, flags: Options, only: Sequence[int], force: bool, warn: Warn
) -> list[PlannedStage] | None:
    """Check and plan a resume, with the flags as changes to the job's settings. Return None if nothing is left."""
    record = handle.record
    for task in only:
        handle.check_task(task)
    if wrong_options := [name for name in flags if record.kind not in OPTIONS[name].commands]:
        raise GpuhopError(f"--{wrong_options[0]} is not an option of `{record.kind}`, which started job {record.id}")
    check_capabilities(flags, handle.backend.kind.capabilities, record.target.name)
    status = handle.status()
    if status.needs_submit and not flags.keys() - NOT_SETTINGS and not only:
        return handle.plan_next(status, warn)
    _check_is_over(status, force)
    if (status.state == "succeeded" or status.tasks.cancelled == status.tasks.total) and not only:
        return None
    if calls.holds_code(handle.job) and status.counted.failed and not handle.job.snapshot:
        warn(
            "the job has its own copy of your script's functions. If you have edited them, run the script again instead"
        )
    if record.kind == "run" and not _has_lost_only_its_result(handle, status):
        only = [0]  # Even if it exited 0, which the scheduler may have overruled.
    return plan_submission(handle, status, flags, force, warn, only=only)


def plan_submission(
    handle: JobHandle,
    status: Status,
    flags: Options,
    force: bool,
    warn: Warn,
    only: Sequence[int] = (),
    added: Sequence[int] = (),
) -> list[PlannedStage]:
    """Plan the next submission of a job that has ended. With tasks about to be `added`, failed ones stay failed."""
    record = handle.record
    former = handle.settings(status)
    if former.notify and "notify" not in flags:
        warn("the address of --notify is not kept, so this run sends no message. For one, give --notify again")
    settings = _changed_settings(handle, flags, former._replace(notify=None), warn)._replace(cost_limit=None)
    if lacking := unknown_to_runner(handle.job, settings):
        option = "per-gpu auto" if lacking[0] == "per_gpu_auto" else lacking[0].replace("_", "-")
        raise GpuhopError(
            f"job {record.id} keeps the runner of an earlier gpuhop, which lacks --{option}. "
            f"Leave that out, or start a new job: gpuhop {record.kind} --from {record.id}"
        )
    if (typed := flags.get("env")) and any(placeholders.PREFIX in value for _, value in typed):
        if not handle.job.fills_placeholders:
            raise GpuhopError(
                f"job {record.id} keeps the runner of an earlier gpuhop, which fills no placeholders in -e. "
                f"Leave them out, or start a new job: gpuhop {record.kind} --from {record.id}"
            )
        grid.check_own_placeholders([value for _, value in typed], list(handle.tasks[0].parameters), warn)
    read_secrets(settings)
    if settings.check:
        from . import preflight

        will_prepare = any(each.record.name == stages.PREPARE and each.state != "succeeded" for each in status.stages)
        preflight.enforce(preflight.of_target(handle.backend, handle.job, will_prepare), settings, warn)
    submission = Submission(
        status.submission + 1,
        settings,
        only=sorted(set(only)) or None,
        shards=_shards(handle, status, only, added),
        changes=status.changes,
        keeps_failures=bool(added),
    )
    if handle.job.after and not any(handle.progress.ledger.attempts):
        last = parse_submission(handle.store.document(paths.submission(status.submission)))
        awaited = after.for_resume(dependencies.of(last), record, handle.backend, force)
        submission = submission._replace(dependencies=awaited)
    job = handle.job._replace(total=record.total + len(added))
    return plan_stages(record, job, submission, status, warn)


def submit_resume(handle: JobHandle, planned: Sequence[PlannedStage], flags: Options, force: bool) -> None:
    """Submit what `plan_resume` has planned."""
    launch.pull_image(planned)
    settings = planned[-1].plan.submission.settings
    if "notify" in flags or not settings.notify:  # Otherwise this only goes on with a submission that a client owes.
        notify.request(handle.store, planned, flags.get("notify"), handle.last_status)
    handle.record = records.remember(unknown(handle.record, "resumed"))
    if handle.backend.transport.is_local:
        from ...remote.jobdir import outputs

        outputs.unlink_fetched(handle.record.folder)
    for stage in planned:
        if stage.plan.submission.number == 1:  # This undoes a cancel of submission 0.
            stage.store.call(submissions.rewrite_pending, stage.plan.submission)
    launch.launch(planned, force)


def _changed_settings(handle: JobHandle, flags: Options, settings: Settings, warn: Warn) -> Settings:
    if not handle.job.script:
        return to_settings(flags, settings)
    from .batch_script import sizing

    flags, settings = sizing.resumed(handle.job, flags, settings)
    return sizing.refit(handle.job, flags, to_settings(flags, settings), handle.backend, warn)


def _shards(handle: JobHandle, status: Status, only: Sequence[int], added: Sequence[int]) -> list[int] | None:
    """Return the shards that have work left, or None for all."""
    count = handle.job.shards
    if count == 1:
        return None
    if only:
        return sorted({task % count for task in only})
    left_alone = (*DONE, *FAILURES) if added else DONE
    unfinished = {task % count for task, state in enumerate(handle.progress.ledger.states) if state not in left_alone}
    unfinished.update(task % count for task in added)
    lost = {shard for shard, state in enumerate(status.shards) if state == "lost"}
    return sorted(unfinished | lost) or None


def _has_lost_only_its_result(handle: JobHandle, status: Status) -> bool:
    """Tell whether a run's success is in the journal, and no submission since has asked to run it again."""
    if status.state != "lost" or not status.counted.succeeded:
        return False
    later = range(handle.progress.newest_submission + 1, status.submission + 1)
    return not any(handle.store.document(paths.submission(number)).get("only") for number in later)


def _check_is_over(status: Status, force: bool) -> None:
    """Refuse to resume a job that cannot be read or may still run."""
    job_id = status.record.id
    if status.is_unreadable or (status.state == "lost" and not status.shards):
        raise GpuhopError(f"job {job_id} cannot be resumed: {status.reason}")
    if status.has_ended or (status.needs_submit and not status.rate) or (force and status.is_elsewhere):
        return
    if status.state != "unknown":
        raise GpuhopError(f"job {job_id} is already {status.state}. Try `gpuhop wait {job_id}`, or cancel it first")
    advice = "If you are sure that it is not, add --force" if status.is_elsewhere else "Try again later"
    raise GpuhopError(f"job {job_id} may still be running: {status.reason}. {advice}")
