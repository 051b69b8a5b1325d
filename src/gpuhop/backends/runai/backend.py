"""This backend submits a workload for each shard. As on Slurm, the client and the pods share the job folder."""

import contextlib
import re
import shlex
from collections.abc import Mapping, Sequence

from ...model.status import Record, Status
from ...model.target import Target
from ...remote.gpus.capacity import Capacity
from ...remote.jobdir import paths, submissions
from ...remote.jobdir import secrets as stored_secrets
from ...remote.jobdir.pod_spec import FIND_PYTHON, PodSpec
from ...remote.jobdir.result import Outcome
from ...remote.jobdir.shard_state import ShardState
from ...remote.jobdir.spec import Job, Submission
from ...remote.schedulers import runai
from ...remote.schedulers.runai import RunaiJob, RunaiShard, Workload
from ...remote.system.backoff import wait_until
from ...remote.system.errors import GpuhopError
from ...transport import Transport
from .. import state
from ..base import Backend, HealthCheck, Plan, Platform, sharing_advice
from ..pods import request
from ..polling import PollSchedule
from ..store import JobStore
from . import cli, states


class RunaiBackend(Backend):
    """A `RunaiBackend` serves a Run:ai target that has a `root`."""

    late_file_seconds = 10.0

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._config = target.settings
        self._cli = cli.Runai(self.transport, self._config)
        self._schedule = PollSchedule()
        self._workloads: dict[str, Workload | None] = {}
        self._outage: str | None = None

    def locate(self, typed: list[str], base: str | None) -> list[tuple[str, bool]]:
        root = f"{self.storage_root()}/"
        found = super().locate([path for path, _ in request.locate(typed, base)], None)
        return [(path, exists or not path.startswith(root)) for path, exists in found]

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        settings = request.with_gpu_count(submission.settings)
        if settings.gpu_type:
            raise GpuhopError("on Run:ai the node pool chooses the type of GPU. Use --node-pool, and -g with a number")
        if kubectl_keys := self._config.keys() & {"namespace", "context", "kubeconfig", "linger"}:
            key = min(kubectl_keys)
            raise GpuhopError(f"`{key}` is for a runai target that has no `root`, and so goes through kubectl")
        if not re.fullmatch(r"[\w@%+./-]+", record.folder):
            raise GpuhopError(f"runai cannot pass on the path {record.folder}. Choose a `root` with a plain name")
        with_pools = settings._replace(node_pool=settings.node_pool or self._config.get("node_pools", []))
        image, mounts = request.image(settings, self._config), self._mounts(settings.mounts)
        commands = {}
        for shard in submission.shards or range(job.shards):
            name = paths.unique_name(job.id, submission.number, shard)
            script = ["sh", f"{record.folder}/{paths.pod_spec(submission.number, shard)}.sh"]
            as_user = self._config.get("run_as_user", True)
            commands[shard] = self._cli.submit_arguments(name, image, with_pools, mounts, as_user, script)
        scripts = [(shard, shlex.join(["runai", *arguments])) for shard, arguments in commands.items()]
        advice = sharing_advice(settings.per_gpu or 1, settings.mps)
        description = request.describe(settings, len(commands), "Run:ai workload")
        return Plan(submission._replace(settings=settings), description, advice, scripts, image, placement=commands)

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> None:
        self._schedule.reset()
        folder, number, requeues = record.folder, plan.submission.number, plan.submission.settings.requeue
        requests = []
        for shard, arguments in plan.placement.items():
            name = paths.unique_name(record.id, number, shard)
            spec = PodSpec(name, "Run:ai", folder, number, shard, is_requeued=requeues, attach_by_port=True)
            script = f"set -- {folder}/{paths.RUNNER} pod {folder}/{paths.pod_spec(number, shard)}{_script()}"
            requests.append(runai.WorkloadRequest(spec, script, arguments, self._cli.describe_arguments(name)))
        self.store(record).call(runai.submit, plan.submission, requests, dict(secrets), token, self._cli.host)

    def status(self, records: Sequence[Record], is_polling: bool = False) -> list[Status]:
        return self._statuses(records, self._query(records, is_polling))

    def reconcile(self, records: Sequence[Record], is_polling: bool = False) -> list[Status]:
        jobs = self._query(records, is_polling)
        for shard in (shard for job in jobs for shard in job.shards if not shard.saved):
            self._clean_up(shard.state, shard.is_shell)
        return self._statuses(records, jobs)

    def cancel(self, status: Status, grace: float) -> None:
        store = self.store(status.record)

        def shards() -> list[RunaiShard]:
            return self.transport.call(runai.states, [store.path])[0].shards

        for shard in shards():
            store.call(submissions.mark_cancelled, shard.state.submission)
        wait_until(lambda: not any(map(states.is_working, shards())), grace + 15, 0.2)
        for shard in filter(states.is_unsettled, shards()):
            self._cli.delete(shard.state.name)
            store.call(stored_secrets.remove, shard.state.submission, shard.state.shard)
        self._schedule.reset()

    def capacity(self) -> Capacity:
        from .capacity import cluster_capacity

        return cluster_capacity(self._cli, self._config)

    def store(self, record: Record) -> JobStore:
        return _RunaiStore(self.transport, record, self._cli)

    def platform(self) -> Platform:
        # The login host is not a node, so its architecture says nothing. Without --run-as-user, the image's user runs.
        login = super().platform()
        return login._replace(architectures=[]) if self._config.get("run_as_user", True) else Platform(0, 0, [])

    def health_checks(self) -> list[HealthCheck]:
        def project() -> str:
            name = self._config.get("project", "your default project")
            return f"{name} holds {len(self._cli.phases())} of gpuhop's workloads"

        return [
            HealthCheck("runai", lambda: f"generation {self._cli.generation} of the command", None, is_required=True),
            HealthCheck("project", project, "Run `runai login`, and check `project`"),
        ]

    def _mounts(self, typed: Sequence[str]) -> list[request.Mount]:
        """Return the pod's mounts. Unless one of them holds the root, the root is assumed to be on every node."""
        root = self.storage_root()
        volume = [f"{self._config['volume']}:{root}"] if "volume" in self._config else []
        mounts = request.mounts([*self._config.get("mounts", []), *volume, *typed])
        holders = sorted((mount for mount in mounts if mount.holds(root)), key=lambda mount: len(mount.path))
        if holders:
            source, path, is_read_only = holders[-1]
            if not is_read_only and (source == path or not source.startswith("/")):
                return mounts
        return [*(mount for mount in mounts if mount.path != root), request.Mount(root, root)]

    def _query(self, records: Sequence[Record], is_polling: bool) -> list[RunaiJob]:
        """Read the job folders, and ask Run:ai about the shards whose state they leave open."""
        folders = [record.folder for record in records]
        jobs = self.transport.call(runai.states, folders)
        self._schedule.reset_on_change(job.state for job in jobs)
        unsettled = [shard.state.name for job in jobs for shard in job.shards if states.is_unsettled(shard)]
        if unsettled and (not is_polling or self._schedule.is_due or not self._workloads.keys() >= set(unsettled)):
            self._query_workloads(unsettled)
            for shard in (shard for job in jobs for shard in job.shards if shard.state.name in unsettled):
                self._time_pull_failure(shard)
            # Run:ai first: once it says that a workload has ended, the folder is final.
            jobs = self.transport.call(runai.states, folders)
        return jobs

    def _time_pull_failure(self, shard: RunaiShard) -> None:
        """Keep track of how long a workload's image has failed to be pulled, and let it go on trying for a while."""
        own = shard.state
        workload = self._workloads.get(own.name)
        if workload is None:
            return
        is_failing = states.fails_to_pull(workload)
        if is_failing != (shard.failing_seconds is not None):
            self.transport.call(runai.mark_pull_failure, own.folder, own.submission, own.shard, is_failing)
        if is_failing and (shard.failing_seconds or 0) < request.boot_time(self._config):
            self._workloads[own.name] = workload._replace(may_recover=states.may_recover(workload))

    def _statuses(self, records: Sequence[Record], jobs: list[RunaiJob]) -> list[Status]:
        def outcome(shard: RunaiShard) -> Outcome:
            return states.outcome_of(shard, shard.saved or self._workloads.get(shard.state.name), self._outage)

        pairs = zip(records, jobs, strict=True)
        return [state.combine(record, job.state, list(map(outcome, job.shards))) for record, job in pairs]

    def _describe(self, name: str, phase: str | None) -> Workload | None:
        """Return the details of a workload, or None if Run:ai does not know it. `phase` is from the listing."""
        if phase == "running":
            return Workload(phase)
        description = self._cli.describe(name)  # Also for one that the list may have left out.
        if description is None:
            return None
        phase = phase or str(description.get("general", {}).get("phase") or description.get("status")).lower()
        output = self._cli.log_tail(name) if phase in states.ENDED else ""
        return Workload(phase, cli.explain(description), output, is_oom="OOMKilled" in str(description))

    def _clean_up(self, shard: ShardState, is_shell: bool) -> None:
        """Once a shard is over, keep Run:ai from starting it again, and remove its secrets."""
        workload, has_result = self._workloads.get(shard.name), states.has_final_result(shard)
        if not (has_result or states.is_over(workload)):
            return
        has_succeeded = shard.summary is not None and shard.summary.state == "succeeded"
        with contextlib.suppress(runai.Failed):
            may_restart = has_result or (workload and workload.phase not in states.ENDED)
            if may_restart and (is_shell or not has_succeeded):  # A site may restart even a workspace that succeeded.
                self._cli.delete(shard.name)
            ending = workload or Workload("deleted")
            self.transport.call(runai.save_ending, shard.folder, shard.submission, shard.shard, ending)

    def _query_workloads(self, names: list[str]) -> None:
        """Ask Run:ai about these workloads, and store its answer or its error."""
        self._schedule.record_query()
        try:
            phases = self._cli.phases()
            self._workloads = {name: self._describe(name, phases.get(name)) for name in names}
            self._outage = None
        except runai.Failed as error:
            self._workloads, self._outage = dict.fromkeys(names), str(error)


class _RunaiStore(JobStore):
    """This store also forwards ports to a job's workloads, and deletes them with the job."""

    def __init__(self, transport: Transport, record: Record, command: cli.Runai) -> None:
        super().__init__(transport, record.folder)
        self._job_id = record.id
        self._cli = command

    def port_forwarder(self, start: str) -> list[str]:
        # `runai exec` takes no piped input.
        number = self.document(paths.owner(start))["submission"]
        return self._cli.forwarder(paths.unique_name(self._job_id, number, paths.parse_start(start)[0]))

    def remove(self, job_id: str, newest: int | None = None) -> None:
        with contextlib.suppress(runai.Failed):
            for name in self._cli.phases():
                if re.fullmatch(rf"gpuhop-{job_id}(-\d+)+", name):
                    self._cli.delete(name)
        super().remove(job_id, newest)


def _script() -> str:
    """Return the shell code that runs the image's Python, or prints that there is none."""
    return FIND_PYTHON.replace("\nexit ", f"\necho {shlex.quote(request.NO_PYTHON)}\nexit ")
