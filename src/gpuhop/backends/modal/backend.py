"""This backend creates a Sandbox for each shard, with the job folder on a Volume."""

import contextlib
import functools
import io
import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...model.log import log
from ...model.status import Record, Status
from ...remote.checks.package_commands import MAKES_ENVIRONMENT
from ...remote.gpus.capacity import Capacity, Gpus
from ...remote.jobdir import paths, submissions
from ...remote.jobdir.pod_spec import FIND_PYTHON, NO_PYTHON_EXIT
from ...remote.jobdir.result import Outcome
from ...remote.jobdir.spec import Job, Settings, Submission
from ...remote.pod import archive
from ...remote.system import files, formatting
from ...remote.system.causes import Cause
from ...remote.system.errors import GpuhopError
from ...transport import Unreachable, bundle
from ..base import Access, HealthCheck, Plan, sharing_advice
from ..pods import request
from ..pods.backend import PodState
from ..pods.connection import PodConnection, Storage
from ..pods.log_reader import LogStreamBackend
from ..pods.mirror import Mirror, PodRecord
from ..pods.tail import Tail
from . import connections, output, prices, sdk
from .volume import VolumeStorage

_APP = "gpuhop"
_ROOT = "/gpuhop"
_LONGEST_SECONDS = 86400
_MOST_WRITERS = 5  # What Modal advises for a Volume of version 1.
_IMAGE_FOR_B300 = "pytorch/pytorch:2.9.1-cuda13.0-cudnn9-devel"
_CPUS_PER_GPU, _MEGABYTES_PER_GPU = 4, 16384
_FAILURES = {
    "preempted": Outcome("preempted", "Modal preempted it"),
    "timeout": Outcome("timeout", "Modal ended it at its limit"),
    "user_terminated": Outcome("cancelled", "it was terminated from outside gpuhop"),
    "app_stopped": Outcome("cancelled", "its app was stopped from outside gpuhop"),
    "scheduling_timeout": Outcome("failed", "Modal had no such machine free"),
    "spend_limit": Outcome("failed", "the workspace has reached its spending limit"),
    **dict.fromkeys(
        ("memory_limit", "memory_contention", "memory_thrashing"), Outcome("oom", formatting.OUT_OF_MEMORY)
    ),
}


class Machine(NamedTuple):
    """A `Machine` holds the resources of a Sandbox. It is the `placement` of a plan on Modal."""

    gpu: str | None
    cores: float
    megabytes: int
    mounts: list[request.Mount]


class ModalBackend(LogStreamBackend):
    """A `ModalBackend` creates, follows and terminates Sandboxes."""

    service = "Modal"
    disk_full_advice = (
        "A Volume of version 1 is also full at 500,000 files. Delete some, or set `volume` to a new name and "
        "`volume_version` to 2"
    )

    def storage_root(self) -> str:
        return _ROOT

    @functools.cached_property
    def _prices(self) -> prices.Prices:
        sdk.load()
        return prices.Prices(self._config)

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        settings = request.with_gpu_count(submission.settings)
        if (settings.time or 0) > _LONGEST_SECONDS:
            raise GpuhopError("a Sandbox lasts at most 24h. Ask for less with -t, and add --requeue")
        if job.keep and job.workdir.startswith("/"):
            raise GpuhopError("on Modal, --keep finds files only in the snapshot. Write them to $GPUHOP_OUT instead")
        mounts = request.mounts([*self._config.get("mounts", []), *settings.mounts])
        for mount in mounts:
            if mount.source.startswith("/") or mount.source == self._volume_name or mount.holds(_ROOT):
                raise GpuhopError(f"on Modal, a mount is VOLUME:DST, of another Volume than the one at {_ROOT}")
        request.check_prepared_persists(job, settings, [_ROOT, *(m.path for m in mounts if not m.is_read_only)])
        count = settings.gpus or 0
        gpu, rate = self._prices.gpu(settings.gpu_type or prices.DEFAULT_GPU, count) if count else (None, 0.0)
        cpus = settings.cpus or settings.slots or _CPUS_PER_GPU * count or 2
        if settings.mem:
            megabytes = math.ceil(settings.mem / (1 << 20))
        else:
            megabytes = _MEGABYTES_PER_GPU * count if count else 2048 * cpus
        machine = Machine(f"{gpu}:{count}" if gpu else None, cpus / 2, megabytes, mounts)  # A core is two CPUs.
        pods = len(submission.shards or range(job.shards))
        what = f"{cpus} CPUs and {megabytes / 1024:g} GB"
        if gpu:
            what = f"{count} x {gpu}, {what}"
        cost_lines = [("storage", f"the Volume {self._volume_name}, which gpuhop never deletes")]
        if not self._prices.are_live(gpu):
            cost_lines.append(("prices", "built in, since Modal would not give the workspace's own"))
        image = request.image(settings, self._config, _IMAGE_FOR_B300 if gpu == "B300" else request.DEFAULT_IMAGE)
        if "compile_caches" not in self._config and "compile_caches" in (job.runner_settings or ()):
            settings = settings._replace(compile_caches="auto")
        return Plan(
            submission._replace(settings=settings._replace(gpu_type=gpu, cpus=settings.cpus if count else cpus)),
            f"a Sandbox with {what}" if pods == 1 else f"{pods} Sandboxes, each with {what}",
            self._advice(settings, gpu, image, pods),
            container=image,
            rate=rate + self._prices.host(machine.cores, megabytes),
            cost_lines=cost_lines,
            placement=machine,
        )

    def _advice(self, settings: Settings, gpu: str | None, image: str, pods: int) -> list[str]:
        advice = sharing_advice(settings.per_gpu or 1, settings.mps)
        if settings.requeue:
            advice.append("on Modal a job is requeued only while a client follows it, or at the next `wait`")
        if gpu == "B200+" and image == request.DEFAULT_IMAGE:
            advice.append(f"B200+ may bring a B300, which needs CUDA 13. For that: --image {_IMAGE_FOR_B300}")
        if self._config.get("volume_version") != "2":
            if pods > _MOST_WRITERS:
                advice.append(
                    f"{pods} Sandboxes will write to one Volume, and Modal advises at most {_MOST_WRITERS}. "
                    "Lower --jobs, or set `volume` to a new name and `volume_version` to 2"
                )
            if any(map(MAKES_ENVIRONMENT.search, settings.setup)):
                advice.append(
                    "--setup may put an environment on the Volume for each job, and many files slow every start. "
                    "--python-env builds one that jobs share"
                )
        return advice

    def cancel(self, status: Status, grace: float) -> None:
        mirror = Mirror(status.record.folder)
        submissions.mark_cancelled(mirror.folder, status.submission)
        for pod_record in mirror.open_records():
            if not pod_record.native_id:
                # The command that waits for it to be scheduled holds the mirror's lock until then.
                self._end(pod_record)
        super().cancel(status, grace)

    def capacity(self) -> Capacity:
        known = prices.Prices(self._config)
        if isinstance(known.error, Unreachable):
            raise known.error
        notes = ["Modal does not tell its stock. CPUs and memory cost extra"]
        if not known.is_live:
            notes.append("the prices are built in, since Modal would not give the workspace's own")
        return Capacity([Gpus(name, price=known.rate(name)) for name in known.names], is_rented=True, notes=notes)

    def health_checks(self) -> list[HealthCheck]:
        def login() -> str:
            with sdk.calling() as modal:
                running = list(modal.Sandbox.list(app_id=self._app.app_id))
                return f"SDK {modal.__version__}; {len(running)} of gpuhop's Sandboxes are running"

        def volume() -> str:
            with sdk.calling():
                self._volume(self._volume_name).hydrate()
            return f"job folders last on {self._volume_name}"

        return [
            HealthCheck("login", login, None, is_required=True),
            HealthCheck("volume", volume, "Check `volume` and `environment`"),
        ]

    @property
    def _volume_name(self) -> str:
        return str(self._config.get("volume", "gpuhop"))

    @property
    def _where(self) -> dict[str, str | None]:
        """These keyword arguments select the target's Modal environment."""
        return {"environment_name": self._config.get("environment")}

    @functools.cached_property
    def _app(self) -> Any:
        return sdk.load().App.lookup(_APP, create_if_missing=True, **self._where)

    def _volume(self, name: str) -> Any:
        is_own = name == self._volume_name
        version = int(self._config["volume_version"]) if is_own and "volume_version" in self._config else None
        return sdk.load().Volume.from_name(name, create_if_missing=is_own, version=version, **self._where)

    def _launch(self, mirror: Mirror, plan: Plan, pod_record: PodRecord, secrets: Mapping[str, str]) -> None:
        settings = plan.submission.settings
        seconds = min(math.floor(3600 * pod_record.budget / pod_record.rate), _LONGEST_SECONDS) or 1
        pod_record.volume = self._volume_name
        pod_record.may_requeue = settings.requeue and plan.submission.requeues < settings.max_requeues
        pod_record.place = {"seconds": seconds}
        if mirror.is_cancelled(pod_record):
            self._close(mirror, pod_record)
            return
        try:
            arguments = self._upload(mirror, pod_record, seconds)
        except Unreachable as error:
            raise GpuhopError(f"nothing was started: {error}") from None
        mirror.save(pod_record)
        if not pod_record.shard:
            log.info("asking Modal for a Sandbox; a new image takes some minutes")
        with sdk.calling() as modal:
            errors = modal.exception
            try:
                sandbox = self._create(modal, plan, pod_record, arguments, secrets)
            except (errors.AlreadyExistsError, errors.ConflictError, errors.ServiceError, errors.InternalError):
                sandbox = self._find(modal, pod_record)  # The SDK's own retry may have made it, or it ended at once.
                if sandbox is None:
                    raise
        pod_record.native_id, pod_record.began = sandbox.object_id, time.time()
        pod_record.deadline = pod_record.began + seconds

    def _upload(self, mirror: Mirror, pod_record: PodRecord, seconds: int) -> list[str]:
        """Upload a shard's files to the Volume, and return the arguments for the Sandbox's Python.

        The job archive and the runner are uploaded only with the first shard of a submission.
        """
        spec = self._spec(mirror, pod_record)
        stem = f"{spec.folder}/{paths.SUBMISSIONS}/{pod_record.submission}"
        spec = spec._replace(
            capsule=f"{stem}.capsule",
            feeds=True,
            linger=0.0,
            paid_seconds=seconds,
            is_paid_out=seconds < _LONGEST_SECONDS,
        )
        path = f"{spec.folder}/{paths.pod_spec(pod_record.submission, pod_record.shard)}"
        is_first = all(other.submission != pod_record.submission for other in mirror.pod_records())
        with (
            sdk.calling(),
            tempfile.TemporaryFile() as packed,
            self._volume(self._volume_name).batch_upload(force=True) as batch,
        ):
            batch.put_file(io.BytesIO(files.pack(spec._asdict())), path.removeprefix(_ROOT))
            if is_first:
                archive.pack(mirror.folder, packed, with_outputs=False)
                packed.seek(0)
                batch.put_file(packed, f"{stem}.capsule".removeprefix(_ROOT))
                runner = io.BytesIO(bundle.shrink(f"{mirror.folder}/{paths.RUNNER}"))
                batch.put_file(runner, f"{stem}.pyz".removeprefix(_ROOT))
        return [f"{stem}.pyz", "pod", path]

    def _create(
        self, modal: Any, plan: Plan, pod_record: PodRecord, arguments: list[str], secrets: Mapping[str, str]
    ) -> Any:
        machine: Machine = plan.placement
        registry_secret = (
            modal.Secret.from_name(self._config["registry"], **self._where) if "registry" in self._config else None
        )
        volumes = {_ROOT: self._volume(self._volume_name)}
        for source, path, is_read_only in machine.mounts:
            volume = self._volume(source)
            volumes[path] = volume.with_mount_options(read_only=True) if is_read_only else volume
        return modal.Sandbox.create(
            *("sh", "-c", f"exec 2>&1{FIND_PYTHON}", "gpuhop", *arguments),
            app=self._app,
            name=pod_record.name,
            image=modal.Image.from_registry(plan.container, secret=registry_secret).entrypoint([]),
            secrets=[modal.Secret.from_dict(dict(secrets))] if secrets else [],
            timeout=pod_record.place["seconds"],
            gpu=machine.gpu,
            # Use beyond a request is billed too, so the request is also the limit.
            cpu=(machine.cores, machine.cores),
            memory=(machine.megabytes, machine.megabytes),
            volumes=volumes,
        )

    def _find(self, modal: Any, pod_record: PodRecord) -> Any:
        """Return the record's Sandbox, by id or else by name, or None if Modal does not know it."""
        with contextlib.suppress(modal.exception.NotFoundError):
            if pod_record.native_id:
                return modal.Sandbox.from_id(pod_record.native_id)
            return modal.Sandbox.from_name(_APP, pod_record.name, include_terminated=True, **self._where)
        return None

    def _query(self, pod_records: Sequence[PodRecord]) -> dict[str, PodState]:
        found = {}
        for pod_record in pod_records:
            with sdk.calling() as modal, contextlib.suppress(modal.exception.NotFoundError):
                if sandbox := self._find(modal, pod_record):
                    found[pod_record.name] = _pod_state(sandbox)
        return found

    def _sync(self, mirror: Mirror, pod_record: PodRecord, native: PodState) -> PodState:
        pod_record.began = pod_record.began or pod_record.asked
        if native.detail and native.state != "queued":
            self._read_log_streams(
                mirror, pod_record, native, {native.detail.object_id: (native.detail, native.state == "ended")}
            )
        return native

    def _open_tail(self, pod: Any, follow: bool) -> tuple[Tail, bool]:
        sandbox, has_ended = pod
        source = output.stream(sandbox.object_id) if follow or has_ended else output.recent(sandbox)
        return source, not follow

    def _connect(self, pod_record: PodRecord) -> PodConnection:
        if not pod_record.native_id:
            raise Unreachable("its Sandbox does not run")
        return PodConnection(connections.connector(pod_record.native_id), pod_record.name, _ROOT)

    def _volumes(self) -> list[request.Mount]:
        return [*request.mounts(self._config.get("mounts", [])), request.Mount(self._volume_name, _ROOT)]

    def _access(self, is_written: bool) -> Access:
        rate = formatting.money(self._prices.host(connections.STORAGE_POD_CORES, connections.STORAGE_POD_MEGABYTES))
        cost_lines = [("machine", f"a small Sandbox at {rate} an hour, for as long as the copy takes")]
        return super()._access(is_written)._replace(cost_lines=cost_lines)

    def _start_storage_pod(self, pod_record: PodRecord) -> PodConnection:
        with sdk.calling():
            volumes = {mount.path: self._volume(mount.source) for mount in self._volumes()}
            return connections.start_storage_pod(self._app, volumes, _ROOT, _LONGEST_SECONDS)

    def storage(self, pod_record: PodRecord) -> Storage:
        return VolumeStorage(self._volume(self._volume_name))

    def live_storage(self, pod_record: PodRecord) -> Storage:
        return self.storage(pod_record)

    def _ask_to_stop(self, mirror: Mirror, pod_record: PodRecord) -> None:
        with sdk.calling() as modal, contextlib.suppress(ValueError):  # It has ended.
            sandbox = self._find(modal, pod_record)
            sandbox.stdin.write(b"cancel\n")
            sandbox.stdin.drain()

    def _end(self, pod_record: PodRecord) -> None:
        with sdk.calling() as modal, contextlib.suppress(modal.exception.NotFoundError):
            if sandbox := self._find(modal, pod_record):
                sandbox.terminate()


def _pod_state(sandbox: Any) -> PodState:
    status = sandbox.status()
    if status.state.value in sdk.WAITING:
        cause = Cause.STARTING if status.state.value == "starting" else None
        return PodState(
            sandbox.object_id, "queued", f"Modal says {status.state.value}", None, False, sandbox, cause=cause
        )
    if status.state.value != "terminated":
        return PodState(sandbox.object_id, "running", None, None, True, sandbox)
    reason = status.termination_reason.value if status.termination_reason else "unknown"
    failure = _FAILURES.get(reason)
    if reason in ("exited", "failed"):
        failure = Outcome("failed", request.NO_PYTHON) if sandbox.poll() == NO_PYTHON_EXIT else None
    elif failure is None:
        failure = Outcome("failed", f"Modal ended it: {reason.replace('_', ' ')}")
    return PodState(
        sandbox.object_id,
        "ended",
        None,
        failure,
        True,
        sandbox,
        status.since.timestamp() if status.since.year > 2000 else None,
    )
