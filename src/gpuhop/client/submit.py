"""From options to a job that has been handed to its target."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from .. import backends
from ..backends.base import Plan
from ..formats import files, paths
from ..formats.errors import GpuhopError
from ..formats.request import Job, Settings, Submission
from ..host import box, store
from ..model import units
from ..model.options import SCHEDULER, Options, check_capabilities, to_settings
from ..model.status import Record
from ..model.target import Target
from . import config, launch, records, sources, workspace
from .job import JobHandle
from .lineage import Parent

Warn = Callable[[str], None]

_UPLOAD_BYTES = 1 << 20
_TASKS_TO_INSPECT = 20


class Draft(NamedTuple):
    """A job that has passed every check, and has left no trace yet."""

    handle: JobHandle
    job: Job
    source: sources.Source
    workspace: workspace.Workspace
    plan: Plan
    options: Options
    parent: Parent | None


def prepare(kind: str, named_job: str | None, flags: Options, warn: Warn) -> Draft:
    target, options, parent = _resolve(kind, named_job, flags, warn)
    backend = backends.connect(target)
    check_capabilities(options, backend.capabilities, target.name)
    base = Settings(
        target_setup=target.settings.get("setup", []),
        caches=target.kind != "local",
        is_scheduled=SCHEDULER in backend.capabilities,
        container=target.settings.get("container") if "image" in options else None,
    )
    if kind == "sweep":
        options, base = _with_tacc_variables(options, base)
    settings = to_settings(options, base)
    launch.read_secrets(settings)
    source = (parent and parent.source(kind, options)) or sources.read(kind, options, warn)
    backend.transport.warm_up()
    words = [word for task in sources.first_tasks(source, _TASKS_TO_INSPECT) for word in task.argv]
    sources.point_out_gpu_choice(words, settings.setup, warn)
    place = workspace.choose(target, backend.transport, options, [*words, *settings.setup], warn)
    job = Job(
        id=records.new_id(),
        name=options.get("name", source.name),
        kind=kind,
        created=time.time(),
        total=source.total,
        tasks=source.tasks,
        workdir=place.workdir,
        snapshot=place.snapshot is not None,
        task_dirs=options.get("task-dirs", False),
        shards=min(options.get("jobs", 1), source.total),
        target_kind=target.kind,
        keep=options.get("keep", []),
        inputs=place.inputs,
        done=parent.done(source.total) if parent and options.get("unfinished") else [],
    )
    folder = f"{backend.transport.root()}/jobs/{job.id}"
    live_folder = None if job.snapshot else job.workdir
    handle = JobHandle(Record(job.id, job.name, kind, job.created, job.total, folder, target, os.getcwd(), live_folder))
    plan = launch.plan(backend, handle.record, job, Submission(1, settings), warn)
    return Draft(handle, job, source, place, plan, options, parent)


def submit(draft: Draft, say: Warn) -> None:
    handle = draft.handle
    try:
        _upload(draft)
        launch.pull_image(handle.backend, handle.record, draft.plan, say)
        records.save(handle.record)
    except BaseException:
        _discard(handle)
        raise
    try:
        launch.submit(handle.backend, handle.record, draft.plan, force=False)
    except launch.Unclear:
        raise
    except (GpuhopError, OSError):
        _discard(handle)
        raise


def _resolve(kind: str, named_job: str | None, flags: Options, warn: Warn) -> tuple[Target, Options, Parent | None]:
    configured = config.load(os.getcwd(), warn)
    target, options = configured.resolve(kind, named_job, flags)
    parent = Parent(options["from"]) if "from" in options else None
    if parent:
        target, options = configured.resolve(kind, named_job, {"on": parent.target.name, **flags})
        options = parent.adjust(target, options)
    elif options.get("unfinished"):
        raise GpuhopError("--unfinished needs --from JOB")
    if target.kind == "local" and "on" not in flags and box.is_login_node():
        raise GpuhopError(
            "this looks like a login node: it has a Slurm config, but no allocation and no GPU. "
            "Choose a target with --on, get an allocation first, or type --on local to run here anyway"
        )
    return target, options, parent


def _upload(draft: Draft) -> None:
    transport, folder = draft.handle.backend.transport, draft.handle.record.folder
    # Submission 0 is never run. It lets `resume` submit a job whose client died just before doing so.
    contents = {
        paths.JOB: files.pack(draft.job._asdict()),
        paths.submission(0): files.pack(draft.plan.submission._replace(number=0).to_json()),
    }
    if draft.workspace.snapshot:
        contents[paths.MANIFEST] = files.pack(draft.workspace.snapshot.manifest)
    transport.call(store.create_job, folder, transport.runner(), contents)
    if rows := draft.source.rows:
        size = rows.seek(0, os.SEEK_END)
        rows.seek(0)
        while data := rows.read(_UPLOAD_BYTES):
            transport.call(store.append, f"{folder}/{paths.TASKS}", data, sync=rows.tell() == size)
    if draft.workspace.snapshot:
        from . import snapshot

        snapshot.send(draft.workspace.snapshot, transport, folder)
    if draft.parent:
        draft.parent.hand_on(folder)


def _discard(handle: JobHandle) -> None:
    records.remove(handle.record)
    with contextlib.suppress(GpuhopError, OSError):
        handle.delete()
        handle.prune_code()


def _with_tacc_variables(options: Options, base: Settings) -> tuple[Options, Settings]:
    """TACC launcher's variables stand in for options that were left out."""
    stand_ins = {}
    workdir = os.environ.get("LAUNCHER_WORKDIR")
    if workdir:
        stand_ins["workdir"] = workdir
    job_file = os.environ.get("LAUNCHER_JOB_FILE")
    if job_file and not options.keys() & sources.OPTIONS:
        in_workdir = os.path.join(workdir or "", job_file)
        stand_ins["file"] = in_workdir if os.path.exists(in_workdir) and not os.path.exists(job_file) else job_file
    # Inside one of our own tasks, LAUNCHER_PPN describes the enclosing sweep.
    if os.environ.get("LAUNCHER_PPN") and "GPUHOP_TASK" not in os.environ:
        try:
            base = base._replace(tasks_per_node=units.positive(os.environ["LAUNCHER_PPN"]))
        except ValueError as error:
            raise GpuhopError(f"LAUNCHER_PPN: {error}") from None
    return {**stand_ins, **options}, base
