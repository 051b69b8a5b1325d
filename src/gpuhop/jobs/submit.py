"""`submit` turns a draft into a job: it asks before spending, uploads the job's files, and launches it."""

import contextlib
import shutil
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..backends import kinds
from ..model.log import log
from ..remote.jobdir import file_access, paths, snapshots
from ..remote.system import files, formatting
from ..remote.system.errors import GpuhopError
from . import launch, notify, query, records, stages
from .create.draft import Draft
from .handle import JobHandle
from .plan import PlannedStage

if TYPE_CHECKING:
    from ..remote.python_env.spec import EnvSpec

# Shows what the planned stages may cost, and raises unless the user agrees or has passed -y.
Confirm = Callable[[Sequence[PlannedStage], bool], None]


def submit(draft: Draft, confirm: Confirm, announce: bool = True) -> JobHandle:
    """Submit a draft. If that certainly fails, nothing of the job is left."""
    confirm(draft.planned, draft.options.get("yes", False))
    handle = draft.handle
    try:
        for stage in draft.planned:
            _upload(draft, stage)
        launch.pull_image(draft.planned)
        notify.request(handle.store, draft.planned, draft.options.get("notify"), None)
        records.save(handle.record)
    except BaseException:
        _discard(handle)
        raise
    try:
        launch.launch(draft.planned, force=False)
    except launch.SubmissionUnconfirmed:
        raise
    except (GpuhopError, OSError) as error:
        has_stage = isinstance(error, launch.PartlySubmitted)
        if _is_taken_over(handle, has_stage):
            raise
        if has_stage:
            handle.cancel()
        _discard(handle)
        raise
    if announce:
        log.info(_describe(draft))
    return handle


def _upload(draft: Draft, stage: PlannedStage) -> None:
    """Create the folder of a stage or of the job, with its runner, its tasks and its snapshot."""
    transport, folder = draft.handle.backend.transport, stage.record.folder
    workspace = draft.smoke_workspace if stage.plan.submission.settings.stage == stages.SMOKE else draft.workspace
    contents = {paths.JOB: files.pack(stage.job._asdict())}
    if draft.source.script and stage.job.script:
        contents[paths.SCRIPT] = draft.source.script
    if workspace.snapshot:
        contents[paths.MANIFEST] = files.pack(workspace.snapshot.manifest)
    for name, spec in _env_specs(draft, stage).items():
        contents[name] = files.pack(spec.to_json())
        if stage.job.name == stages.ENV and stage.backend.kind.is_mirrored:
            from .create.python_env.place import remember_stage

            remember_stage(stage.backend, spec.digest, stage.plan.container or "", folder)
    # Submission 0 is never run. It lets `resume` submit a job whose client died just before doing so.
    unsubmitted = stage.plan.submission._replace(number=0)
    runner, installed = transport.runner()
    created = transport.begin(file_access.create_job, folder, runner, contents, unsubmitted)
    find_missing = transport.begin(snapshots.missing, folder) if workspace.snapshot else list
    installed()
    created()
    missing = find_missing()  # Before any upload: the target reads nothing while it waits to write this long reply.
    for name, source in ((paths.TASKS, draft.source.rows), (paths.CALLS, draft.source.calls)):
        if source:
            from ..transport.transfer import Upload

            upload = Upload(transport, stage.record.id, sync=True)
            source.seek(0)
            with upload.open(f"{folder}/{name}") as file:
                shutil.copyfileobj(source, file, 1 << 20)
            upload.flush()
    if workspace.snapshot:
        from .create import snapshot

        snapshot.send(workspace.snapshot, transport, folder, missing)
    if draft.parent and stage.job.parent and not stage.job.inherits_at_start:
        draft.parent.copy_outputs(folder)


def _env_specs(draft: Draft, stage: PlannedStage) -> dict[str, "EnvSpec"]:
    """Return the Python environments that a stage or the job may build, by the name of each one's file."""
    specs = {}
    if draft.python_env and stage.job.python_env:
        specs[paths.PYTHON_ENV] = draft.python_env
    if stage.job.sampler_env:
        from .create.python_env import sampler

        specs[paths.SAMPLER_ENV] = sampler.env_spec()
    return specs


def _is_taken_over(handle: JobHandle, has_submitted_a_stage: bool) -> bool:
    """Tell whether another command has resumed or cancelled the job while this one was submitting it."""
    try:
        (status,) = query.reconcile([handle.record])
    except (GpuhopError, OSError):
        return False
    unclaimed = [status] if has_submitted_a_stage else [status, *status.stages]
    return status.state == "cancelled" or any(each.submission for each in unclaimed)


def _discard(handle: JobHandle) -> None:
    """Delete the record and, if possible, the files of a job that was not submitted."""
    records.remove(handle.record)
    with contextlib.suppress(GpuhopError, OSError):
        handle.delete_files()
        handle.prune_code()


def _describe(draft: Draft) -> str:
    job, target = draft.job, draft.handle.record.target
    text = f"job {job.id} ({job.name})"
    if not kinds.of(target).is_local:
        text += f" on {target.name}"
    if job.takes_calls:
        text += f": {draft.plan.description}"
    elif job.kind == "sweep":
        seed = f", from --sample-seed {job.tasks['search']['seed']}" if "search" in job.tasks else ""
        text += f": {formatting.count(job.total, 'task')}{seed}; {draft.plan.description}"
    return text
