"""This backend creates a Job for each shard.

Its files travel in a Secret, and its results come back in the pod's log.
"""

import contextlib
import io
import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ...model.log import log
from ...model.status import Record
from ...model.target import Target
from ...remote.gpus.capacity import Capacity
from ...remote.jobdir import paths, shard_state
from ...remote.jobdir.pod_spec import PodSpec, control_folder
from ...remote.jobdir.spec import Job, Settings, Submission
from ...remote.pod import archive
from ...remote.system import files, formatting
from ...remote.system.backoff import Backoff
from ...remote.system.causes import Cause
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import LoginFailed, Unreachable, bundle
from ..base import HealthCheck, Plan, Platform, sharing_advice
from ..pods import request
from ..pods.backend import PodState
from ..pods.connection import PodConnection
from ..pods.log_reader import LogStreamBackend
from ..pods.mirror import Mirror, PodRecord
from ..pods.tail import Tail
from . import admission, events, manifest, node_labels, states
from .kubectl import Kubectl

_SECRET_BYTES = 1 << 20
_STORAGE_POD_TIMEOUT_SECONDS = 600.0


class KubernetesBackend(LogStreamBackend):
    """A `KubernetesBackend` serves a Kubernetes target, or a Run:ai target that has no `root`."""

    shares_storage = True
    service = "Kubernetes"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        is_runai = target.kind == "runai"
        self._config = dict(manifest.from_runai(target.settings)) if is_runai else target.settings
        self._kubectl = Kubectl(self._config, "Run `runai login`" if is_runai else "Log in to the cluster again")

    def storage_root(self) -> str:
        return manifest.root(self._config)

    def pinned(self) -> Target:
        settings = dict(self.target.settings)
        if os.environ.get("KUBECONFIG"):
            settings.setdefault(
                "kubeconfig", os.pathsep.join(map(os.path.abspath, os.environ["KUBECONFIG"].split(os.pathsep)))
            )
        with contextlib.suppress(GpuhopError, LookupError, TypeError):  # Inside a pod there is no context.
            context = self._kubectl.json("config", "view", "--minify")["contexts"][0]
            settings["context"] = context["name"]
            settings["namespace"] = self._config.get("namespace") or context["context"].get("namespace", "default")
        return self.target._replace(settings=settings)

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        settings = request.with_gpu_count(submission.settings)
        nodes, is_durable = settings.nodes or 1, manifest.volume(self._config) is not None
        if nodes > 1 and job.kind == "sweep":
            raise GpuhopError(f"here a sweep spreads over pods with --jobs {nodes}, not with --nodes")
        if request.needs_storage(job, settings, self.storage_root()) and not is_durable:
            raise GpuhopError(
                f"--prepare and a relative --data need storage that lasts, and {self.target.name} has none. "
                "Set its `volume` to a claim, or --mount the data and give its absolute path"
            )
        mounts = [*manifest.target_mounts(self._config), *request.mounts(settings.mounts)]
        request.check_prepared_persists(job, settings, [m.path for m in mounts if not m.is_read_only])
        product = node_labels.product(self._kubectl, settings.gpu_type) if settings.gpu_type else None
        jobs = {}
        for shard in submission.shards or range(job.shards):
            name = paths.unique_name(job.id, submission.number, shard)
            made = manifest.job(name, settings, self._config, product, requeues=settings.requeue and nodes == 1)
            jobs[shard] = self._patched(made, settings.patch)
        advice = sharing_advice(settings.per_gpu or 1, settings.mps)
        if not is_durable and not settings.stage:
            advice.append(self._no_storage_warning(settings))
        if nodes > 1:
            wait = formatting.duration(request.boot_time(self._config))
            advice.append(
                f"pods are placed one by one. The first hold their GPUs for up to {wait}, and then the job fails"
            )
        if settings.requeue and nodes > 1:
            advice.append("a job of several nodes is requeued only while a client follows it, or at the next `wait`")
        scripts = [(shard, json.dumps(made, indent=2)) for shard, made in jobs.items()]
        description = request.describe(settings, len(jobs) * nodes)
        image = request.image(settings, self._config)
        return Plan(submission._replace(settings=settings), description, advice, scripts, image, placement=jobs)

    def has_lasting_storage(self) -> bool:
        return manifest.volume(self._config) is not None

    def capacity(self) -> Capacity:
        from .capacity import cluster_capacity

        return cluster_capacity(self._kubectl, self._config)

    def platform(self) -> Platform:
        """Read the platform off the pod that a job would get, so that the target's `patch` counts."""
        job = self._patched(manifest.job("gpuhop-image", Settings(gpus=1), self._config, None, False), [])
        pod = job["spec"]["template"]["spec"]
        (container,) = (each for each in pod["containers"] if each["name"] == manifest.CONTAINER)
        user = {**pod.get("securityContext", {}), **container.get("securityContext", {})}
        resource = self._config.get("gpu_resource", "nvidia.com/gpu")
        found = node_labels.architectures(self._kubectl, pod.get("nodeSelector", {}), resource)
        return Platform(user.get("runAsUser", 0), user.get("runAsGroup", 0), found)

    def health_checks(self) -> list[HealthCheck]:
        from . import health

        def first_job() -> Json:
            wanted = self.default_settings()
            settings = Settings(gpus=1, cpus=wanted.cpus, mem=wanted.mem)
            return self._patched(manifest.job("gpuhop-check", settings, self._config, None, False), [])

        return health.checks(self._kubectl, self._config, lambda: self.pinned().settings, first_job)

    def _no_storage_warning(self, settings: Settings) -> str:
        """Return the warning for a job on a target that has no volume."""
        wait = formatting.duration(request.linger(self._config))
        warning = (
            f"{self.target.name} has no `volume`, so only logs, $GPUHOP_OUT and --keep files leave the pod. If "
            f"they are over 3 MB, it waits {wait} for a client, and then they are lost; so are those of a pod "
            "that is evicted, or whose node an autoscaler removes, before a client has read them"
        )
        if settings.requeue:
            warning += ". A requeued job starts afresh"
        return warning

    def _patched(self, job: Json, patches: Sequence[str]) -> Json:
        """Return the manifest with the target's patches applied, and then the given ones."""
        for patch in [*self._config.get("patch", []), *patches]:
            job = self._kubectl.json("patch", "--local", "--filename=-", f"--patch={patch}", document=job)
        return job

    def _launch(self, mirror: Mirror, plan: Plan, pod_record: PodRecord, secrets: Mapping[str, str]) -> None:
        settings = plan.submission.settings
        nodes = settings.nodes or 1
        if pod_record.shard == next(iter(plan.placement)):
            self._check_admission(plan.placement[pod_record.shard])
        pod_record.volume = manifest.volume(self._config)
        pod_record.may_requeue = settings.requeue and nodes > 1 and plan.submission.requeues < settings.max_requeues
        pod_record.place = {"image": plan.container, "nodes": nodes}
        spec = self._spec(mirror, pod_record)._replace(feeds=True, is_requeued=settings.requeue and nodes == 1)
        if nodes > 1:
            peers = [f"{pod_record.name}-{node}.{pod_record.name}" for node in range(nodes)]
            spec = spec._replace(
                peers=peers,
                attempt=shard_state.next_attempt(mirror.folder),
                seconds_for_peers=request.boot_time(self._config),
            )
        contents = {"runner.pyz": bundle.shrink(f"{mirror.folder}/{paths.RUNNER}")}
        max_bytes = _SECRET_BYTES - len(contents["runner.pyz"]) - len(files.dumps([spec, dict(secrets)])) - 2048
        spec = self._route_archive(mirror, pod_record, spec, contents, max_bytes)
        contents["order"] = files.pack({**spec._asdict(), "secrets": dict(secrets)})
        extras = [manifest.secret(pod_record.name, contents)]
        if nodes > 1:
            extras.append(manifest.service(pod_record.name))
        mirror.save(pod_record)
        self._create(pod_record, plan.placement[pod_record.shard], extras)
        mirror.save(pod_record)
        if pod_record.awaits_capsule:
            self._upload_when_running(mirror, pod_record)

    def _check_admission(self, job: Json) -> None:
        try:
            refusal = admission.try_pod(self._kubectl, job)
        except Unreachable as error:
            raise GpuhopError(f"nothing was submitted: {error}") from None
        if refusal:
            raise GpuhopError("the cluster would refuse the job's pod. " + "\n".join(refusal))

    def _route_archive(
        self, mirror: Mirror, pod_record: PodRecord, spec: PodSpec, contents: dict[str, bytes], max_bytes: int
    ) -> PodSpec:
        """Choose how the job archive reaches the pod, and return the spec with the archive's path.

        It is added to the Secret's `contents` if it fits. Otherwise it is uploaded to the volume or, with no volume,
        later by a client that waits for the pod.
        """
        small = _BoundedBuffer(max_bytes)
        with contextlib.suppress(OverflowError):
            archive.pack(mirror.folder, small, mirror.must_send_outputs(pod_record))
            contents["capsule"] = small.getvalue()
            return spec._replace(capsule=f"{manifest.SECRET_PATH}/capsule")
        if not pod_record.is_durable:
            pod_record.awaits_capsule = True
            return spec
        path = f"{spec.folder}/{paths.SUBMISSIONS}/{pod_record.submission}.capsule"
        if all(other.submission != pod_record.submission for other in mirror.pod_records()):
            storage_pod = self.connections.to_storage(pod_record)
            storage_pod.send_archive(mirror, path, mirror.must_send_outputs(pod_record))
            self.connections.close_storage(pod_record.volume)  # It may hold a claim that only one node can mount.
        return spec._replace(capsule=path)

    def _create(self, pod_record: PodRecord, job: Json, extras: list[Json]) -> None:
        """Create the Secret and any Service, and then the Job, and make the Job their owner.

        The Secret goes first, since a pod that lacks it would wait with its GPUs.
        """
        everything = {"apiVersion": "v1", "kind": "List", "items": extras}
        try:
            self._kubectl.run("create", "--filename=-", document=everything)
        except GpuhopError as error:
            self._remove(pod_record, "secret", "service", ignore_errors=True)
            raise GpuhopError(f"nothing was submitted: {error}") from None
        try:
            made = self._kubectl.json("create", "--filename=-", document=job)
        except GpuhopError as error:
            if not isinstance(error, Unreachable) or isinstance(error, LoginFailed):
                self._remove(pod_record, "secret", "service", ignore_errors=True)
                raise GpuhopError(f"the cluster refused the job: {error}") from None
            time.sleep(2)
            made = self._kubectl.json("get", "job", pod_record.name, "--ignore-not-found")
            if not made:
                raise
        pod_record.native_id = pod_record.name
        patch = json.dumps(manifest.owned_by(pod_record.name, made["metadata"]["uid"]))
        with contextlib.suppress(GpuhopError):  # The client removes them too.
            self._kubectl.run("patch", *(f"{each['kind']}/{pod_record.name}" for each in extras), f"--patch={patch}")

    def _upload_when_running(self, mirror: Mirror, pod_record: PodRecord) -> None:
        """Wait until the shard's pods run and have been sent the job archive."""
        log.info(f"job {mirror.id} is too large for a Secret and there is no `volume`, so this waits for its pod")
        logged_reason, backoff = None, Backoff(0.65, 15.0, factor=1.3)
        while pod_record.awaits_capsule and not pod_record.is_closed and not mirror.is_cancelled(pod_record):
            backoff.sleep()
            self._sync_other_shards(mirror, pod_record)
            errors = self._refresh_locked([(mirror, pod_record)], may_reuse=False, may_rent=True)
            if errors:
                raise Unreachable(str(errors[mirror.id]))
            if (
                pod_record.state == "queued"
                and pod_record.reason != logged_reason
                and pod_record.cause is not Cause.STARTING
            ):
                logged_reason = pod_record.reason
                log.info(f"job {mirror.id} is queued: {logged_reason}")

    def _query(self, pod_records: Sequence[PodRecord]) -> dict[str, PodState]:
        selector = f"--selector={manifest.NAME_LABEL} in ({','.join(pod_record.name for pod_record in pod_records)})"
        items = self._kubectl.json("get", "jobs,pods", selector)["items"]
        found = {}
        for job in (item for item in items if item["kind"] == "Job"):
            name = job["metadata"]["name"]
            pods = [i for i in items if i["kind"] == "Pod" and i["metadata"]["labels"][manifest.NAME_LABEL] == name]
            place = next(pod_record.place for pod_record in pod_records if pod_record.name == name)
            fault = events.start_fault(self._kubectl, pods, place, request.boot_time(self._config))
            found[name] = native = states.pod_state(job, pods, fault)
            if native.state == "queued" and (native.cause is Cause.STARTING or not pods):
                found[name] = events.with_last_event(self._kubectl, native, job, pods)
        return found

    def _open_tail(self, pod: Any, follow: bool) -> tuple[Tail, bool]:
        return self._kubectl.tail(pod["metadata"]["name"], follow), not follow

    def _sync(self, mirror: Mirror, pod_record: PodRecord, native: PodState) -> PodState:
        pods: dict[str, Json] = native.detail or {}
        running = [name for name, pod in pods.items() if states.is_running(pod)]
        pod_record.place["pod"] = running[-1] if running else None
        if "capsules" in pod_record.place or pod_record.awaits_capsule:  # A requeued pod needs it too.
            self._send_archive_to_pods(mirror, pod_record, running)
        self._read_log_streams(mirror, pod_record, native, pods)
        exit_manifest = mirror.exit_manifest(pod_record)
        if (
            running
            and exit_manifest
            and exit_manifest.lingers
            and pod_record.place.get("released") != exit_manifest.time
        ):
            try:
                connection = self.connections.to_pod(pod_record)
                connection.catch_up(mirror, pod_record)
                self._collect(mirror, pod_record, connection)
            except Unreachable as error:
                return native._replace(reason=f"its pod waits for its files to be collected, but {error}")
            pod_record.has_gaps, pod_record.place["released"] = False, exit_manifest.time
            connection.release()
            self._schedule.reset()
        return native

    def _send_archive_to_pods(self, mirror: Mirror, pod_record: PodRecord, running: list[str]) -> None:
        """Send the job archive to each running pod that has not had it."""
        served = pod_record.place.setdefault("capsules", [])
        for pod in (pod for pod in running if pod not in served):
            connection = PodConnection(self._kubectl.connector(pod), pod_record.name, self.storage_root())
            with contextlib.closing(connection):
                connection.phase()
                connection.send_archive(mirror, f"{control_folder(pod_record.name)}/capsule", with_outputs=True)
            served.append(pod)
        pod_record.awaits_capsule = len(served) < pod_record.place["nodes"]

    def _connect(self, pod_record: PodRecord) -> PodConnection:
        if not pod_record.place.get("pod"):
            raise Unreachable("its pod does not run")
        return PodConnection(self._kubectl.connector(pod_record.place["pod"]), pod_record.name, self.storage_root())

    def _volumes(self) -> list[request.Mount]:
        if mounts := manifest.target_mounts(self._config):
            return mounts
        raise GpuhopError(f"{self.target.name} has no storage that outlasts a pod. Set its `volume` to a claim")

    def _start_storage_pod(self, pod_record: PodRecord) -> PodConnection:
        storage_pod = PodRecord(f"gpuhop-helper-{os.urandom(4).hex()}", 0, 0, time.time())
        made = self._patched(manifest.storage_pod(storage_pod.name, pod_record.place["image"], self._config), [])
        log.info(f"reaching the storage of {self.target.name} through a small pod")
        self._kubectl.run("create", "--filename=-", document=made)
        try:
            backoff = Backoff(0.4, 10.0, factor=1.3)
            while not (native := self._query([storage_pod]).get(storage_pod.name)) or native.state != "running":
                if (
                    not native
                    or native.state == "ended"
                    or time.time() - storage_pod.asked > _STORAGE_POD_TIMEOUT_SECONDS
                ):
                    why = None
                    if native:
                        why = native.failure.reason if native.failure else native.reason
                    raise GpuhopError(f"the pod that was to reach the storage did not start: {why or 'it has ended'}")
                backoff.sleep()
        except BaseException:
            self._remove(storage_pod, "job", ignore_errors=True)
            raise
        connector = self._kubectl.connector(next(iter(native.detail)))
        return PodConnection(connector, storage_pod.name, self.storage_root(), lambda: self._remove(storage_pod, "job"))

    def _end(self, pod_record: PodRecord) -> None:
        self._remove(pod_record, "job", "secret", "service")

    def forget(self, pod_record: PodRecord) -> None:
        self._end(pod_record)

    def _clean_up(self, pod_record: PodRecord, native: PodState) -> None:
        """Delete the Secret and the Service, and the Job too if the cluster would keep it running for ever.

        A finished Job is kept, so that the user can inspect it.
        """
        if native.is_stuck:
            self._remove(pod_record, "job", "secret", "service")
        else:
            self._remove(pod_record, "secret", "service", ignore_errors=True)

    def _remove(self, pod_record: PodRecord, *kinds: str, ignore_errors: bool = False) -> None:
        """Delete the shard's objects of these kinds. With `ignore_errors`, ignore a failure."""
        names = [
            f"{kind}/{pod_record.name}" for kind in kinds if kind != "service" or pod_record.place.get("nodes", 1) > 1
        ]
        try:
            self._kubectl.run("delete", *names, "--ignore-not-found", "--wait=false")
        except GpuhopError:
            if not ignore_errors:
                raise


class _BoundedBuffer(io.BytesIO):
    """This buffer raises OverflowError when a write would exceed its size limit."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self._max_bytes = max_bytes

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._max_bytes:
            raise OverflowError
        return super().write(data)
