"""From options to a job that has been handed to its target."""

import contextlib
import io
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from .. import backends
from ..backends.base import Backend, Plan
from ..formats import files, paths
from ..formats.errors import GpuhopError
from ..formats.request import Job, Settings, Submission
from ..formats.tasks import Task, TaskList
from ..host import box, store
from ..model import units
from ..model.options import Options, to_settings
from ..model.status import Record
from ..model.target import Target
from . import config, records, sources
from .job import JobHandle, read_secrets

if TYPE_CHECKING:
    from .snapshot import Snapshot

Warn = Callable[[str], None]

_UPLOAD_BYTES = 1 << 20
_TASKS_TO_INSPECT = 20


class Draft(NamedTuple):
    """A job that has passed every check, and has left no trace yet."""

    record: Record
    job: Job
    source: sources.Source
    snapshot: "Snapshot | None"
    backend: Backend
    plan: Plan
    options: Options


def prepare(kind: str, named_job: str | None, flags: Options, warn: Warn) -> Draft:
    target, options = config.load(os.getcwd()).resolve(kind, named_job, flags)
    if target.kind == "local" and "on" not in flags and box.is_login_node():
        raise GpuhopError(
            "this looks like a login node: it has a Slurm config, but no allocation and no GPU. "
            "Choose a target with --on, get an allocation first, or type --on local to run here anyway"
        )
    base = Settings(setup=target.settings.get("setup", []))
    if kind == "sweep":
        options, base = _with_tacc_variables(options, base)
    settings = to_settings(options, base)
    read_secrets(settings)
    source = sources.read(kind, options, warn)
    workdir, snapshot = _workspace(target, options, source, warn)
    job = Job(
        id=records.new_id(),
        name=options.get("name", source.name),
        kind=kind,
        created=time.time(),
        total=source.total,
        tasks=source.tasks,
        workdir=workdir,
        snapshot=snapshot is not None,
        task_dirs=options.get("task-dirs", False),
    )
    backend = backends.connect(target)
    folder = f"{backend.transport.root()}/jobs/{job.id}"
    record = Record(job.id, job.name, kind, job.created, job.total, folder, target)
    plan = backend.plan(record, job, Submission(1, settings))
    for advice in plan.advice:
        warn(advice)
    return Draft(record, job, source, snapshot, backend, plan, options)


def submit(draft: Draft) -> JobHandle:
    handle = JobHandle(draft.record, draft.backend)
    try:
        _upload(draft)
        records.save(draft.record)
    except BaseException:
        _discard(handle)
        raise
    try:
        draft.backend.submit(draft.record, draft.plan, read_secrets(draft.plan.submission.settings), force=False)
    except (GpuhopError, OSError):
        _discard(handle)
        raise
    return handle


def first_tasks(source: sources.Source, most: int) -> list[Task]:
    if source.rows:
        source.rows.seek(0)
    tasks = TaskList(source.tasks, lambda: source.rows or io.BytesIO())
    return [tasks[number] for number in range(min(most, source.total))]


def _upload(draft: Draft) -> None:
    transport, folder = draft.backend.transport, draft.record.folder
    contents = {paths.JOB: files.pack(draft.job._asdict())}
    if draft.snapshot:
        contents[paths.MANIFEST] = files.pack(draft.snapshot.manifest)
    transport.call(store.create_job, folder, transport.runner(), contents)
    if rows := draft.source.rows:
        size = rows.seek(0, os.SEEK_END)
        rows.seek(0)
        while data := rows.read(_UPLOAD_BYTES):
            transport.call(store.append, f"{folder}/{paths.TASKS}", data, sync=rows.tell() == size)
    if draft.snapshot:
        from . import snapshot

        snapshot.send(draft.snapshot, transport, folder)


def _discard(handle: JobHandle) -> None:
    with contextlib.suppress(GpuhopError, OSError):
        handle.delete()


def _with_tacc_variables(options: Options, base: Settings) -> tuple[Options, Settings]:
    """TACC launcher's variables stand in for options that were left out."""
    stand_ins = {}
    workdir = os.environ.get("LAUNCHER_WORKDIR")
    if workdir:
        stand_ins["workdir"] = workdir
    job_file = os.environ.get("LAUNCHER_JOB_FILE")
    if job_file and not options.keys() & {"file", "command", "param", "table"}:
        in_workdir = os.path.join(workdir or "", job_file)
        stand_ins["file"] = in_workdir if os.path.exists(in_workdir) and not os.path.exists(job_file) else job_file
    # Inside one of our own tasks, LAUNCHER_PPN describes the enclosing sweep.
    if os.environ.get("LAUNCHER_PPN") and "GPUHOP_TASK" not in os.environ:
        try:
            base = base._replace(tasks_per_node=units.positive(os.environ["LAUNCHER_PPN"]))
        except ValueError as error:
            raise GpuhopError(f"LAUNCHER_PPN: {error}") from None
    return {**stand_ins, **options}, base


def _workspace(target: Target, options: Options, source: sources.Source, warn: Warn) -> tuple[str, "Snapshot | None"]:
    """The folder that tasks start in, and the snapshot that it lies in, if any."""
    workdir = os.path.realpath(os.path.expanduser(options.get("workdir", ".")))
    if not os.path.isdir(workdir):
        raise GpuhopError(f"the working folder {workdir} does not exist")
    inputs = [os.path.abspath(os.path.join(workdir, path)) for path in options.get("data", [])]
    for path in inputs:
        if not os.path.exists(path):
            raise GpuhopError(f"--data: {path} does not exist")
    if not (options.get("snapshot") or options.get("task-dirs")):
        return workdir, None
    from . import snapshot

    root = snapshot.project_root(workdir)
    links = {os.path.relpath(path, root): path for path in inputs if path.startswith(f"{root}/")}
    taken = snapshot.take(root, links, target.settings.get("max_snapshot", snapshot.DEFAULT_LIMIT))
    inside = os.path.relpath(workdir, root)
    words = [word for task in first_tasks(source, _TASKS_TO_INSPECT) for word in task.argv]
    for path in snapshot.left_out(taken, inside, [*words, *options.get("setup", [])]):
        warn(f"the command names {path}, which is left out of the snapshot. If it is an input, add --data {path}")
    return inside, taken
