"""`create_draft` turns options into a job that is checked and planned, and has left no trace yet."""

import os
import time
from typing import TYPE_CHECKING, NamedTuple

from ... import backends
from ...backends import kinds
from ...backends.base import Backend, Plan
from ...model import parsers
from ...model.log import log
from ...model.options import SEARCH_OPTIONS, Options, check_capabilities, to_settings
from ...model.status import Record
from ...model.target import Target
from ...remote.checks import command_text, entry_points, package_commands
from ...remote.host import machine
from ...remote.jobdir.spec import Job, Settings, Submission
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from .. import records, stages
from ..handle import JobHandle
from ..plan import PlannedStage, Warn, plan_stages, read_secrets
from . import after, commit, framework_checks, preflight, project_packages, samples, sources, workspace
from .parent import Inheritance, Parent

if TYPE_CHECKING:
    from ...remote.python_env.spec import EnvSpec
    from .batch_script.resolve import Resolved

_TASKS_TO_INSPECT = 20
_SETTINGS_OF_TARGET = ("srun_args", "mount_home", "model_caches", "compile_caches")
_MANY_TASKS = 50_000  # Half of the smallest quota that is usual for a home folder, 100,000 files.
_SLEEP_FOREVER = ["sleep", str(2**31 - 1)]


class Draft(NamedTuple):
    """A `Draft` is a job that has passed every check, and of which nothing has been written yet."""

    handle: JobHandle
    job: Job
    source: sources.Source
    workspace: workspace.Workspace
    smoke_workspace: workspace.Workspace
    planned: list[PlannedStage]
    options: Options
    parent: Parent | None
    python_env: "EnvSpec | None"
    batch_script: "Resolved | None" = None

    @property
    def plan(self) -> Plan:
        return self.planned[-1].plan


def create_draft(
    kind: str,
    named_job: str | None,
    flags: Options,
    warn: Warn,
    is_probe: bool = False,
    make_source: sources.Maker | None = None,
) -> Draft:
    """Resolve the options, read the tasks, take the snapshot, run the checks and plan the job.

    A probe job checks its data itself, and not in a stage. `make_source` gives the tasks, in place of the options.
    """
    find_commit = commit.start_query(os.getcwd())
    target, options, parent, batch = _resolve(kind, named_job, flags, warn)
    if batch:
        kind = batch.script.kind
    if is_shell := kind == "shell":
        kind, options = "run", {"name": "shell", **options, "command": _SLEEP_FOREVER}
        if options.get("nodes", 1) > 1 and backends.connect(target).kind.runs_pods:
            raise GpuhopError(f"on {target.name} a shell has one pod. Leave out --nodes")
    check_capabilities(options, backends.connect(target).kind.capabilities, target.name)
    backend = backends.connect(target)
    base = Settings(
        target_setup=target.settings.get("setup", []),
        caches=not backend.kind.is_local or bool(target.settings.keys() & {"model_caches", "compile_caches"}),
        is_shell=is_shell,
        is_scheduled=backend.kind.has_queue,
        container=target.settings.get("container") if "image" in options else None,
        **{name: target.settings[name] for name in _SETTINGS_OF_TARGET if name in target.settings},
    )
    source = None
    if kind == "sweep" and not batch:
        options, base = _with_tacc_variables(options, base)
    if make_source:
        options = {name: value for name, value in options.items() if name not in SEARCH_OPTIONS}
    if "wandb" in options:
        from .wandb import sweep_file

        # The file outranks the config's defaults, though not a named job or a flag.
        own = {**backends.load_config().jobs.get(named_job or "", {}), **flags, "wandb": options["wandb"]}
        options = {name: value for name, value in options.items() if name in own or name not in SEARCH_OPTIONS}
        options, source, rungs = sweep_file.read(options, warn)
        base = base._replace(prune_rungs=rungs)
    settings = to_settings(options, base)
    if make_source:
        source = make_source(target, options)
    shards = options.get("jobs", 1)
    if batch:
        from .batch_script import sizing

        source, settings = batch.script.source(), sizing.fit(batch, flags, settings, backend, warn)
        shards = sizing.count_shards(batch, source.total)
    read_secrets(settings)
    if source is None and parent:
        source = parent.source(kind, options, warn)
    if source is None:
        source = sources.read(kind, options, warn)
    sources.check_placeholders(source, options, warn)
    samples.check(source.tasks, settings, min(shards, source.total), warn)
    if source.total >= _MANY_TASKS and backend.has_lasting_storage():
        warn(
            f"each of the {source.total:,} tasks that prints leaves a log, and a quota may allow only 100,000 files. "
            "Set the target's `root` to a scratch folder, or do more in each task"
        )
    backend.warm_up()
    commands = [] if make_source or batch else [task.argv for task in sources.first_tasks(source, _TASKS_TO_INSPECT)]
    arguments = [argument for argv in commands for argument in argv]
    scripts = entry_points.of_job(commands)
    settings = settings._replace(entries=scripts, checks_data=is_probe)
    sources.warn_of_gpu_choice(arguments, settings.setup, warn)
    if settings.smoke and (advice := stages.hard_coded_processes(arguments)):
        warn(advice)
    arguments += [*settings.setup, settings.prepare or ""]
    if batch:
        place = batch.choose_workspace(backend, arguments, warn)
    else:
        place = workspace.choose(backend, options, arguments, warn)
    smoke_place = workspace.for_smoke(backend, options, place, arguments, warn) if settings.smoke else place
    python_env = None if is_probe else _read_python_env(options, settings, place, source, arguments, warn)
    inheritance = Inheritance([], None)
    if parent and kind == "sweep":
        inheritance = parent.inheritance(source, options, warn)
    awaited = after.find(options.get("after", []))
    job_id = records.new_id()
    folder = f"{backend.transport.root()}/jobs/{job_id}"
    job = Job(
        id=job_id,
        name=options.get("name", source.name),
        kind=kind,
        created=time.time(),
        total=source.total,
        tasks=source.tasks,
        workdir=place.workdir,
        snapshot=place.snapshot is not None,
        task_dirs=options.get("task-dirs", False),
        shards=min(shards, source.total),
        target_kind=target.kind,
        keep=options.get("keep", []),
        inputs=place.inputs,
        done=inheritance.done,
        stages=[] if is_probe else _stages(backend, folder, settings, place, source, warn),
        source=find_commit(),
        parent=parent.id if parent else None,
        keeps_edits=is_shell,
        matched=inheritance.matched,
        runner_settings=Settings._fields,
        fills_placeholders=True,
        typed={name: options[name] for name in ("data", "workdir", "python-env", "pip") if options.get(name)},
        python_env=python_env.digest if python_env else None,
        project=None if python_env else _project(place),
        after=[record.id for record in awaited],
        inherits_at_start=bool(parent and parent.is_awaited),
        takes_changes=True,
    )
    if batch:
        typed = {name: flags[name] for name in ("workdir", "sbatch") if name in flags}
        typed.update({"jobs": "1"} if options.get("jobs") == 1 else {})
        others = {name: value for name, value in (job.typed or {}).items() if name != "workdir"}
        job = job._replace(script=batch.record(place)._asdict(), typed={**others, **typed})
    if settings.check:
        found = preflight.of_code(scripts, place, workspace.is_here(backend), kind == "sweep", settings)
        found += preflight.of_target(backend, job, stages.PREPARE in job.stages)
        local_folder = preflight.local_folder(place, workspace.is_here(backend)) or os.devnull
        found += framework_checks.check(job, settings, source, commands, local_folder)
        if batch:
            from .batch_script import checks

            found = checks.check(batch, settings, place) + [each for each in found if each.path != batch.script.path]
        preflight.enforce(found, settings, warn, is_dry=options.get("dry-run", False))
    live_folder = None if job.snapshot else job.workdir
    target = backend.pinned()
    backend = backends.connect(target)
    record = Record(
        job.id, job.name, kind, job.created, job.total, folder, target, os.getcwd(), live_folder, None, job.stages
    )
    if python_env or samples.uses_tpe(job.tasks):
        from .python_env import stage

        job = stage.add_to(job, backend, record, settings, python_env, warn)
        record = record._replace(stages=job.stages, login_stages=job.login_stages)
    first = Submission(1, settings, dependencies=after.for_new_job(awaited, record, backend))
    planned = plan_stages(record, job, first, None, warn)
    if settings.smoke:
        smoke_job = planned[-2].job._replace(
            workdir=smoke_place.workdir,
            snapshot=smoke_place.snapshot is not None,
            project=None if python_env else _project(smoke_place),
        )
        planned[-2] = planned[-2]._replace(job=smoke_job)
    return Draft(JobHandle(record), job, source, place, smoke_place, planned, options, parent, python_env, batch)


def _project(place: workspace.Workspace) -> Json | None:
    """Return what makes an editable install of the project import the snapshot, if that holds a package."""
    if place.snapshot is None:
        return None
    packages = project_packages.names_in(place.snapshot.root, place.snapshot.manifest["files"])
    return None if packages is None else {"root": place.snapshot.root, "packages": packages}


def _read_python_env(
    options: Options,
    settings: Settings,
    place: workspace.Workspace,
    source: sources.Source,
    arguments: list[str],
    warn: Warn,
) -> "EnvSpec | None":
    """Return the spec of the job's Python environment, if it has one."""
    if not (options.get("python-env") or options.get("pip")):
        return None
    if any(map(package_commands.ACTIVATES.search, settings.setup)):
        raise GpuhopError("--setup activates an environment, so it cannot go with --python-env or --pip. Choose one")
    from .python_env.read import read

    is_map = source.tasks.get("is_map", False)
    spec = read(options.get("python-env"), options.get("pip", []), place.snapshot, settings.env, is_map, warn)
    installs = command_text.search(package_commands.INSTALLS, command_text.of_shell(arguments, "."))
    if place.snapshot is None and "workdir" in options and os.path.isdir(place.workdir):
        spec = spec._replace(live_project=os.path.abspath(spec.live_project))
    return spec._replace(needs_layer=settings.is_shell or bool(installs))


def _stages(
    backend: Backend,
    folder: str,
    settings: Settings,
    place: workspace.Workspace,
    source: sources.Source,
    warn: Warn,
) -> list[str]:
    """Return the names of the stages that must run before the job, in order."""
    prepares = bool(settings.prepare)
    if settings.prepare and place.snapshot and not place.inputs:
        warn(
            "--prepare has a copy of the project to itself. Name what it makes with --data, or the job will not see it"
        )
    # Where the client cannot see the storage, the stage itself checks whether the data is there.
    if settings.prepare and not settings.prepare_again and not backend.kind.is_mirrored:
        from ...remote.host.preflight import is_prepared

        prepares = not backend.transport.call(is_prepared, folder, place.inputs, settings)
        if not prepares:
            log.info("--prepare is skipped, since its data is there. --prepare-again runs it anyway")
    checks = settings.check and bool(place.inputs) and backend.kind.is_mirrored and not prepares
    wanted = {
        stages.CHECK: checks,
        stages.PYTHON: source.tasks.get("python_check"),
        stages.PREPARE: prepares,
        stages.SMOKE: settings.smoke,
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def _resolve(
    kind: str, named_job: str | None, flags: Options, warn: Warn
) -> tuple[Target, Options, Parent | None, "Resolved | None"]:
    """Return the target, the options merged with the config, the job that --from names, and any batch script."""
    configured = backends.load_config(warn)
    script, batch = None, None
    if kind == "sbatch":
        from .batch_script import read, resolve

        script = read.read(flags, warn)
        kind = script.kind
    target, options = configured.resolve(kind, named_job, flags)
    awaited = after.find(options.get("after", []))
    parent = Parent(options["from"], [record.id for record in awaited]) if "from" in options else None
    if parent:
        target, options = configured.resolve(kind, named_job, {"on": parent.target.name, **flags})
    elif awaited and "on" not in options and awaited[0].target.name in configured.targets:
        target, options = configured.resolve(kind, named_job, {"on": awaited[0].target.name, **flags})
    if script:
        _, from_config = configured.resolve(kind, named_job, {"on": target.name})
        batch = resolve.resolve(script, target, from_config, flags, warn)
        target, options = batch.target, batch.options
    if parent:
        options = parent.adjust(target, options)
        batch = batch and batch._replace(options=options)
    elif options.get("unfinished"):
        raise GpuhopError("--unfinished needs --from JOB")
    if kinds.of(target).is_local and "on" not in flags and machine.is_login_node(list(kinds.by_scheduler())):
        raise GpuhopError(
            "this looks like a login node: it has a Slurm config, but no allocation and no GPU. "
            "Choose a target with --on, get an allocation first, or type --on local to run here anyway"
        )
    return target, options, parent, batch


def _with_tacc_variables(options: Options, base: Settings) -> tuple[Options, Settings]:
    """Fill in options that were left out from the environment variables of TACC's launcher."""
    defaults = {}
    workdir = os.environ.get("LAUNCHER_WORKDIR")
    if workdir:
        defaults["workdir"] = workdir
    job_file = os.environ.get("LAUNCHER_JOB_FILE")
    if job_file and not options.keys() & sources.OPTIONS:
        in_workdir = os.path.join(workdir or "", job_file)
        defaults["file"] = in_workdir if os.path.exists(in_workdir) and not os.path.exists(job_file) else job_file
    # Inside one of our own tasks, LAUNCHER_PPN describes the enclosing sweep.
    if os.environ.get("LAUNCHER_PPN") and "GPUHOP_TASK" not in os.environ:
        try:
            base = base._replace(tasks_per_node=parsers.positive(os.environ["LAUNCHER_PPN"]))
        except ValueError as error:
            raise GpuhopError(f"LAUNCHER_PPN: {error}") from None
    return {**defaults, **options}, base
