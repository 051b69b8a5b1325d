"""These records say what the client asks for: a job, its settings and its submissions."""

from typing import Any, List, Mapping, NamedTuple, Optional, Sequence

from ..system.files import Json, known_fields, read_json
from . import paths

_MANY_CALLS = 1_000_000


class Job(NamedTuple):
    """A job is the content of `job.json`, which never changes."""

    id: str
    name: str
    kind: str  # "run" or "sweep"
    created: float
    total: int  # As it was submitted. `changes.total` counts the tasks that were added too.
    tasks: Json  # Read by `TaskList`.
    workdir: str  # Relative to the snapshot, where there is one.
    snapshot: bool = False
    task_dirs: bool = False
    shards: int = 1
    target_kind: str = "local"
    keep: Sequence[str] = ()
    inputs: Sequence[str] = ()  # Where the --data paths are on the target.
    done: Sequence[Sequence[int]] = ()  # [first, last] ranges of tasks that succeeded in the job it is --from.
    stages: Sequence[str] = ()  # Those that go before it. Each is a job of its own, in a folder beside this one.
    source: Optional[Json] = None  # The `commit` of the project, and whether it `has_edits`.
    parent: Optional[str] = None  # The job that it is --from.
    keeps_edits: bool = False  # Whether all that changes in its snapshot is fetched.
    # Which of the parent's tasks each task goes on from, as [first here, first there, count]. None: the same number.
    matched: Optional[Sequence[Sequence[int]]] = None
    runner_settings: Optional[Sequence[str]] = None  # Those that its runner knows. None: those of the first release.
    fills_placeholders: bool = False  # Whether its runner knows those that begin with `{gpuhop.`.
    python_env: Optional[str] = None  # The digest of its `python-env.json`.
    project: Optional[Json] = None  # For a snapshot with Python packages: its `root` on the client, and the `packages`.
    typed: Optional[Json] = None  # The options that name the user's own paths, as typed, for the advice of `why`.
    login_stages: Sequence[str] = ()  # Those that run on the login node, whatever the target's `prepare_on`.
    script: Optional[Json] = None  # A `BatchScript`, for a job of `gpuhop sbatch`.
    after: Sequence[str] = ()  # The ids of the jobs that must succeed first.
    inherits_at_start: bool = False  # Whether the runner copies the outputs of `parent`, which had not ended.
    takes_changes: bool = False  # Whether its runner honours `extend` and `cancel --task`.
    sampler_env: Optional[str] = None  # The digest of its `sampler-env.json`, if TPE proposes its tasks.
    sampler_env_is_optional: bool = False  # In the env stage, which leaves out a --setup that may provide Optuna.

    @property
    def takes_calls(self) -> bool:
        """Tell whether it is the job of an `Executor`, which adds calls while it runs."""
        return bool(self.tasks.get("calls", {}).get("client"))

    @property
    def expected_tasks(self) -> int:
        """This is the number of tasks to plan for."""
        return _MANY_CALLS if self.takes_calls else self.total


class Settings(NamedTuple):
    """Settings are a job's resources and limits. `resume` may change them. Times are in seconds."""

    gpus: Optional[int] = None
    gpu_type: Optional[str] = None
    gpus_per_task: Optional[int] = None
    per_gpu: Optional[int] = None
    slots: Optional[int] = None
    tasks_per_node: Optional[int] = None  # TACC's LAUNCHER_PPN: spread over the GPUs, if there are any.
    share: bool = False
    mps: bool = False
    bind: bool = True
    time: Optional[float] = None
    task_time: Optional[float] = None
    grace: float = 10.0
    retries: int = 0
    setup: Sequence[str] = ()
    env: Mapping[str, str] = {}
    secrets: Sequence[str] = ()  # Names only.
    target_setup: Sequence[str] = ()
    caches: bool = False  # Whether to point caches at the target's root.
    is_scheduled: bool = False
    save_signal: str = "SIGTERM"
    nodes: Optional[int] = None
    ranks_per_gpu: Optional[int] = None
    image: Optional[str] = None
    container: Optional[str] = None
    mounts: Sequence[str] = ()
    requeue: bool = False
    max_requeues: int = 10
    idle_stop: Optional[float] = None
    stage: Optional[str] = None  # Its name, in the job that is that stage.
    prepare: Optional[str] = None
    prepare_again: bool = False
    smoke: Optional[float] = None
    smoke_env: Mapping[str, str] = {}
    smoke_until: Optional[str] = None
    check: bool = True
    allow: Sequence[str] = ()  # Codes of findings that do not stop the job.
    entries: Sequence[Sequence[Any]] = ()  # What its tasks run; see `checks/entry_points.py`.
    checks_data: bool = False  # Whether the runner checks the data, in place of the client.
    is_for_gpus: bool = False  # In a stage without GPUs: whether the job itself has some.
    debug: Sequence[str] = ()
    cpus: Optional[int] = None
    warm: bool = False
    preload: Sequence[str] = ()
    profile: bool = False
    profile_window: Sequence[Any] = ()  # "steps" or "seconds", from and to.
    profile_stacks: bool = False
    is_shell: bool = False  # Its task only holds the allocation.
    port: Sequence[Sequence[int]] = ()  # Pairs of a local port and one of the job's.
    tensorboard: Optional[str] = None
    jupyter: bool = False
    mem: Optional[int] = None
    partition: Optional[str] = None
    account: Optional[str] = None
    qos: Optional[str] = None
    sbatch: Sequence[str] = ()
    pod_image: Optional[str] = None  # The image that a pod ran, also where that was a default.
    gpu_fraction: Optional[float] = None
    patch: Sequence[str] = ()
    node_pool: Sequence[str] = ()
    wait_for_stock: Optional[float] = None
    max_cost: Optional[float] = None  # As the user gave it.
    cost_limit: Optional[float] = None  # In force for the whole job.
    budget: Optional[float] = None  # What each shard of this submission may spend.
    srun_args: Sequence[str] = ()
    mount_home: bool = True
    model_caches: str = "auto"  # See `runner/agent/caches.py`.
    compile_caches: str = "root"
    directives: Optional[Mapping[str, Optional[str]]] = None  # Those of a batch script, by long name.
    notify: Optional[str] = None  # "mail" or "url". The address itself is a secret.
    on_end: Optional[str] = None
    stop_on_nan: bool = False
    task_idle: Optional[float] = None
    minimize: Optional[str] = None
    maximize: Optional[str] = None
    pattern: Sequence[str] = ()
    prune: Optional[str] = None  # As "asha:FIRST:FACTOR".
    prune_rungs: Sequence[int] = ()  # The only rungs, where a W&B sweep file sets them.
    per_gpu_auto: bool = False  # In place of `per_gpu`.

    @property
    def objective(self) -> Optional[str]:
        """This is the metric that tasks are judged by."""
        return self.minimize or self.maximize

    @property
    def watches_tasks(self) -> bool:
        """Tell whether the runner must follow what tasks print."""
        return bool(self.objective or self.stop_on_nan or self.task_idle or self.per_gpu_auto)


def unknown_to_runner(job: Job, settings: Settings) -> List[str]:
    """Return the settings in use that the job's own runner would drop, since they were added after it."""
    # Fields are only ever appended.
    known = job.runner_settings or Settings._fields[: Settings._fields.index("budget") + 1]
    defaults = Settings()._asdict()
    used = (name for name, value in settings._asdict().items() if value != defaults[name] and (value or defaults[name]))
    return [name for name in used if name not in known]


class Submission(NamedTuple):
    """A submission is one request to run a job. The first has the number 1, and each resume adds another."""

    number: int
    settings: Settings
    only: Optional[List[int]] = None  # Left out: every task that has not succeeded.
    shards: Optional[List[int]] = None  # Left out: all of them.
    after: Optional[str] = None  # The folder of a stage that must succeed first.
    requeues: int = 0  # How often in a row the client has submitted it again.
    dependencies: Sequence[Json] = ()  # Each is a `Dependency` that must succeed first.
    changes: int = 0  # How many changes the job had when the user asked for this. Later ones are not bound by `only`.
    keeps_failures: bool = False  # Whether tasks that have failed stay failed.

    def to_json(self) -> Json:
        return dict(self._asdict(), settings=self.settings._asdict())


def parse_submission(document: Json) -> Submission:
    return known_fields(Submission, dict(document, settings=known_fields(Settings, document["settings"])))


def read_job(folder: str) -> Job:
    return known_fields(Job, read_json(f"{folder}/{paths.JOB}"))


def read_submission(folder: str, number: int) -> Submission:
    return parse_submission(read_json(f"{folder}/{paths.submission(number)}"))
