"""This backend runs jobs through any batch `Scheduler`, on this machine or behind an SSH login."""

import functools
import math
import shlex
from collections.abc import Callable, Mapping, Sequence

from ..config.paths import user_config
from ..model.status import Record, Status
from ..model.target import Target
from ..remote import schedulers
from ..remote.gpus.capacity import Capacity
from ..remote.jobdir import paths
from ..remote.jobdir.batch_script import native_indices
from ..remote.jobdir.result import RUNNING, STARTING, Outcome
from ..remote.jobdir.shard_state import Liveness, ShardState
from ..remote.jobdir.spec import Job, Settings, Submission
from ..remote.schedulers import login_node
from ..remote.schedulers.base import NativeState, Phase, Scheduler, ScriptHeader
from ..remote.schedulers.login_node import BatchJob, Queue, SchedulerView
from ..remote.schedulers.site import Defaults, Refusal
from ..remote.system.errors import GpuhopError
from ..remote.system.formatting import count
from ..transport.background import in_background
from . import state
from .base import Backend, CheckFailed, HealthCheck, Limits, Plan, Platform, sharing_advice
from .polling import PollSchedule

_CPUS_PER_GPU = 4  # What the advice suggests.
_OTHER_PYTHONS = ("python3", "/usr/bin/python3", "/usr/libexec/platform-python")


class BatchBackend(Backend):
    """A `BatchBackend` submits one scheduler job for each shard."""

    late_file_seconds = 10.0

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        assert self.kind.scheduler
        self._scheduler = schedulers.load(self.kind.scheduler)
        self._queue: Queue | None = None
        self._schedule = PollSchedule()
        self._which = self._scheduler.name, target.settings  # How an endpoint finds the target's cluster.

    @functools.cached_property
    def _defaults(self) -> Callable[[], Defaults]:
        """This waits for the site's defaults. They are asked for in the background, since a login shell is slow."""
        self.transport.warm_up()
        return in_background(lambda: self.transport.call(login_node.defaults, *self._which))

    def warm_up(self) -> None:
        _ = self._defaults

    def pinned(self) -> Target:
        if obstacle := self._defaults().obstacle:
            raise GpuhopError(obstacle)
        return self.target._replace(settings={**self.target.settings, **self._defaults().settings})

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        scheduler, config = self._scheduler, self.target.settings
        settings = scheduler.fit(job, submission.settings, config)
        shards, indices = submission.shards or range(job.shards), native_indices(job)
        if indices:
            done = {task for first, last in job.done for task in range(first, last + 1)}
            shards = [shard for shard in shards if submission.only or shard not in done]
            submission = submission._replace(shards=shards if len(shards) < job.shards else None)
            headers = {0: self._header(record.folder, job, submission.number, 0, [indices[shard] for shard in shards])}
        else:
            headers = {shard: self._header(record.folder, job, submission.number, shard) for shard in shards}
        scripts = [(shard, scheduler.script(job, settings, config, header)) for shard, header in headers.items()]
        advice = sharing_advice(settings.per_gpu or settings.ranks_per_gpu or 1, settings.mps)
        if not settings.stage and not job.script:  # A script has said how many CPUs it wants.
            defaults = self._defaults()
            cpus = scheduler.cpus_per_node(job, submission.settings, config, defaults)
            partition = defaults.cpus.get(settings.partition or config.get("partition") or "")
            advice += _cpu_advice(job, settings, cpus, partition.cpus_of_a_node if partition else 0)
        description = f"{count(len(shards), f'{scheduler.title} job')} of {count(settings.nodes or 1, 'node')}"
        if indices:
            description = f"an array of {description}"
        if settings.gpus is not None:
            description += f" with {count(settings.gpus, 'GPU')}"
        return Plan(submission._replace(settings=settings), description, advice, scripts)

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> None:
        self._queue = None
        self.store(record).call(login_node.submit, *self._which, plan.submission, plan.scripts, dict(secrets), token)

    def status(self, records: Sequence[Record], is_polling: bool = False) -> list[Status]:
        folders = [record.folder for record in records]
        former = self._queue if is_polling and not self._schedule.is_due else None
        jobs, queue = self.transport.call(login_node.states, *self._which, folders, former)
        if self._schedule.reset_on_change(job.state for job in jobs) and former:
            return self.status(records)
        if former is None:
            self._queue = queue
            self._schedule.record_query()
        return [self._status(record, job, queue.error) for record, job in zip(records, jobs, strict=True)]

    def cancel(self, status: Status, grace: float) -> None:
        self._schedule.reset()
        self.store(status.record).call(login_node.cancel, *self._which, grace)

    def capacity(self) -> Capacity:
        return self.transport.call(login_node.capacity, *self._which)

    def health_checks(self) -> list[HealthCheck]:
        scheduler = self._scheduler

        def check_request() -> str:
            self.pinned()
            job = Job("check", "check", "run", 0.0, 1, {}, ".")
            header = self._header(self.transport.root(), job, 1, 0)
            settings = self.default_settings()
            if refusal := self.transport.call(login_node.check_request, *self._which, job, settings, header):
                raise CheckFailed(refusal.words, _remedy(self.target.name, refusal))
            return "a job with the target's settings would be accepted"

        return [
            HealthCheck(
                scheduler.title,
                check_request,
                f"Check that {scheduler.title} is up; then {scheduler.settings_to_check}",
            )
        ]

    def largest_job(self, settings: Settings) -> Limits:
        defaults, name = self._defaults(), settings.partition or self.target.settings.get("partition") or ""
        cpus = defaults.cpus[name].cpus_of_a_node if name in defaults.cpus else None
        return Limits(cpus or None, defaults.longest_times.get(name) or None)

    def platform(self) -> Platform:
        login = super().platform()
        nodes = self.transport.call(login_node.architectures, *self._which)
        return login._replace(architectures=nodes or login.architectures)

    def _header(self, folder: str, job: Job, number: int, shard: int, elements: Sequence[int] = ()) -> ScriptHeader:
        """Return the name, log file and runner command for a shard's batch script."""
        runner = ["-I", "-S", f"{folder}/{paths.RUNNER}", folder, str(number), str(shard), self._scheduler.runner_flag]
        # The nodes may have another system, or other processors, than the login node.
        pythons = dict.fromkeys(
            [self.transport.python(), *(() if "python" in self.target.settings else _OTHER_PYTHONS)]
        )
        find_python = f"""for python in {shlex.join(pythons)}; do "$python" -I -S -c '' 2>/dev/null && break; done"""
        return ScriptHeader(
            name=paths.unique_name(job.id, number, shard),
            folder=folder,
            log=f"{folder}/{paths.scheduler_log(number, shard)}",
            command=f'{find_python}\nexec "$python" {shlex.join(runner)}',
            elements=elements,
        )

    def _status(self, record: Record, job: BatchJob, outage: str | None) -> Status:
        outcomes = [
            outcome_of(self._scheduler, shard, view, record.kind == "run", outage)
            for shard, view in zip(job.state.shards, job.views, strict=True)
        ]
        status = state.combine(record, job.state, outcomes)
        if status.native_id and job.state.shards[0].element is not None:
            status = status._replace(native_id=paths.array_name(status.native_id))
        return status._replace(is_final=status.is_final and not outage)


def _cpu_advice(job: Job, settings: Settings, cpus: int | None, cpus_of_a_node: int = 0) -> list[str]:
    """Return a warning if the job's tasks will outnumber its CPUs, or its GPUs will have one CPU by default."""
    gpus, nodes = settings.gpus or 0, settings.nodes or 1
    if job.kind == "sweep":
        slots = settings.slots or gpus // (settings.gpus_per_task or 1) * (settings.per_gpu or 1)
        at_once = min(slots, math.ceil(job.expected_tasks / (job.shards * nodes)))
    else:
        at_once = gpus * (settings.ranks_per_gpu or 0)
    if cpus is None:
        return []
    has = f"the job will get {count(cpus, 'CPU')}" + (" on each node" if nodes > 1 else "")
    ranks = gpus * (settings.ranks_per_gpu or 0) or 1  # They must get equal shares.
    enough = math.ceil(max(at_once, _CPUS_PER_GPU * gpus) / ranks) * ranks
    if cpus_of_a_node:
        enough = min(enough, cpus_of_a_node // ranks * ranks)
    more = f"For more: --cpus {enough}" if enough > cpus else "A node has no more"
    if at_once > cpus:
        return [f"{has} for {at_once} tasks at a time. {more}"]
    if settings.per_gpu_auto and cpus < enough and not settings.cpus:
        return [f"{has}, which may keep --per-gpu auto from running more tasks. {more}"]
    if gpus and cpus == 1 and not settings.cpus:
        return [f"{has}, which may leave its {count(gpus, 'GPU')} waiting. {more}"]
    return []


def _remedy(name: str, refusal: Refusal) -> str | None:
    """Return what makes a refused job acceptable, if that is known."""
    lines = []
    if refusal.needs_time:
        lines.append(
            f"Every job here needs a time limit. Add one such as -t 1h to each, or put these lines in {user_config()}:"
            f'\n[on.{name}]\ntime = "1h"'
        )
    if refusal.accounts:
        lines.append(
            f"Every job here needs an account, and you may use: {', '.join(refusal.accounts)}. "
            f'Put account = "{refusal.accounts[0]}" under [targets.{name}] in {user_config()}'
        )
    if refusal.partitions:
        lines.append(f"Set `partition` under [targets.{name}] to one of: {', '.join(refusal.partitions)}")
    return "\n".join(lines) or None


def outcome_of(
    scheduler: Scheduler, shard: ShardState, view: SchedulerView, is_run: bool, outage: str | None
) -> Outcome:
    """Return the state of a shard. `outage` is the scheduler's error, if it gave no answer."""
    native = view.native
    if (shard.blocked or shard.is_carried_over) and (ending := shard.own_ending):
        return ending._replace(native_id=view.submitted_id)
    is_done = shard.result is not None and shard.result.state in ("succeeded", "failed")
    is_being_submitted = view.submitted_id is None and shard.runner is Liveness.ALIVE and not shard.has_started
    if native and native.phase is not Phase.ENDED:
        outcome = _of_live(scheduler, shard, native)
    elif native is None and outage and not is_done:
        outcome = Outcome("unknown", f"{scheduler.title} does not answer: {outage}")
    elif native is None and (view.is_new or is_being_submitted):
        outcome = RUNNING if shard.has_started else STARTING
    else:
        outcome = state.of_ended(shard, _ending(scheduler, shard, view), is_run)
    return outcome._replace(native_id=native.id if native else view.submitted_id)


def _of_live(scheduler: Scheduler, shard: ShardState, native: NativeState) -> Outcome:
    """Return the state of a shard that the scheduler has not finished with."""
    if native.phase is Phase.QUEUED:
        return Outcome("queued", f"requeued; {native.reason}" if shard.has_started else native.reason, native.cause)
    summary = shard.summary
    if summary and (summary.requeue or (native.phase is Phase.ENDING and summary.state == "preempted")):
        return Outcome("queued", f"{scheduler.title} is ending this run of it")
    if summary and summary.state == "queued" and not summary.ended:
        return Outcome("queued", summary.reason, summary.cause)
    return Outcome("running", f"{scheduler.title} says {native.state}") if native.phase is Phase.OTHER else RUNNING


def _ending(scheduler: Scheduler, shard: ShardState, view: SchedulerView) -> state.Ending:
    """Return what the scheduler, or its lines in the log, say about how a shard ended."""
    native_state = view.native.state if view.native else view.logged_state
    if native_state and shard.log_tail:
        without_runner = state.with_output("failed", "the runner did not start", shard.log_tail)
    elif native_state:
        without_runner = Outcome("failed", "the runner did not start. Can the nodes see the root of the target?")
    elif view.submitted_id:
        without_runner = Outcome("lost", f"{scheduler.title} does not know it, and it never started")
    else:
        without_runner = Outcome("lost", f"{scheduler.title} does not know it: it was never submitted")
    return state.Ending(
        without_runner,
        failure=scheduler.failures.get(native_state or ""),
        remark=f"{scheduler.title} ended the job as {native_state}",
        has_succeeded=native_state == scheduler.success_state,
        output=shard.log_tail,
    )
