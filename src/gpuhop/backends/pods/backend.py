"""`PodBackend` is the base of the backends whose pods share no folder with the client."""

import contextlib
import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ...config.paths import home
from ...model.log import log
from ...model.parsers import show_size
from ...model.status import Record, Status
from ...model.target import Target
from ...remote.jobdir import paths, submissions
from ...remote.jobdir.pod_spec import PodSpec, control_folder
from ...remote.jobdir.result import Outcome
from ...remote.jobdir.spec import Settings
from ...remote.system.backoff import Backoff, retry, wait_until
from ...remote.system.causes import Cause
from ...remote.system.errors import GpuhopError, Unconfirmed
from ...transport import Transport, Unreachable
from ...transport.local import LocalTransport
from ..base import Access, Backend, Plan, Platform
from ..polling import PollSchedule
from ..store import JobStore
from . import request, states, volumes
from .connection import PodConnection, PodConnections, Storage
from .mirror import Mirror, PodRecord
from .store import MirrorStore

LATE_ARRIVAL_SECONDS = 3600.0  # How long a request that got no answer may still turn into a pod.
_SYNC_SECONDS = 2.0
_SHUTDOWN_SECONDS = 5.0  # From a pod's exit manifest to the end of its bill.
_LARGE_BYTES = 64 << 20


class PodState(NamedTuple):
    """A `PodState` is what the service reports about one submission of one shard."""

    native_id: str | None
    state: str  # queued, running or ended
    reason: str | None = None
    failure: Outcome | None = None
    has_started: bool = True
    detail: Any = None  # Backend-specific data.
    ended: float | None = None  # When it ended, if that is known.
    is_stuck: bool = False  # It counts as ended, and the service would keep it for ever.
    cause: Cause | None = None  # The code for `reason`.


class PodBackend(Backend):
    """A `PodBackend` keeps a local mirror of each job folder, and a `PodRecord` for each submitted shard."""

    service: str  # As messages spell it.
    shares_storage: ClassVar[bool] = False  # Whether other users' pods can mount a job's volume.

    def __init__(self, target: Target) -> None:
        super().__init__(target, LocalTransport(f"{home()}/mirrors", None))
        self._config = target.settings
        self._schedule = PollSchedule()
        self._pod_states: dict[str, PodState] = {}
        self.connections = PodConnections(self._connect, self._start_storage_pod)
        self._is_following = False
        self._synced_at = 0.0

    # A subclass defines these for its service.

    def _launch(self, mirror: Mirror, plan: Plan, pod_record: PodRecord, secrets: Mapping[str, str]) -> None:
        """Start one shard's pod. Save the record before the request, and raise Unreachable if it is unconfirmed."""
        raise NotImplementedError

    def _query(self, pod_records: Sequence[PodRecord]) -> dict[str, PodState]:
        """Return the state of each of these pods that the service knows, by name."""
        raise NotImplementedError

    def _sync(self, mirror: Mirror, pod_record: PodRecord, native: PodState) -> PodState:
        """Update the mirror from the pod, and return the pod's state after that."""
        raise NotImplementedError

    def _connect(self, pod_record: PodRecord) -> PodConnection:
        """Open a connection to a running pod."""
        raise GpuhopError(f"{self.service} does not support attaching to a running job")

    def _start_storage_pod(self, pod_record: PodRecord) -> PodConnection:
        """Start a small pod that mounts the job's storage, and return a connection to it."""
        raise NotImplementedError

    def _volumes(self) -> list[request.Mount]:
        """Return what a storage pod mounts."""
        return [request.Mount(self._config.get("volume", "gpuhop"), self.storage_root())]

    def _access(self, is_written: bool) -> Access:
        """Return access to the target's volumes through a storage pod."""
        place = {"image": request.image(Settings(), self._config)}
        cost_lines = [("machine", "a small one without GPUs, for as long as the copy takes")]
        return Access(
            lambda: self._storage_pod_transport(self._volumes()[-1].source, place),
            cost_lines if self.kind.charges else [],
        )

    def _end(self, pod_record: PodRecord) -> None:
        """Have the service terminate the pod at once."""
        raise NotImplementedError

    def _clean_up(self, pod_record: PodRecord, native: PodState) -> None:
        """Release what a pod leaves behind once it has ended."""

    def _ask_to_stop(self, mirror: Mirror, pod_record: PodRecord) -> None:
        """Ask the runner in the pod to stop, with its grace period."""
        self.connections.to_pod(pod_record).cancel(mirror, pod_record)

    def storage(self, pod_record: PodRecord) -> Storage:
        """Return access to the real job folder of a pod that has ended."""
        return self.connections.to_storage(pod_record)

    def live_storage(self, pod_record: PodRecord) -> Storage:
        """Return access to the real job folder of a running pod."""
        return self.connections.to_pod(pod_record)

    def forget(self, pod_record: PodRecord) -> None:
        """Remove what the service still shows of a job that has ended."""

    # The rest is shared by all services.

    def locate(self, typed: list[str], base: str | None) -> list[tuple[str, bool]]:
        return request.locate(typed, base)

    def access(self, path: str, is_written: bool) -> Access:
        volumes.check_is_persistent(self.target.name, path, self._volumes(), is_written)
        return self._access(is_written)

    @contextlib.contextmanager
    def _storage_pod_transport(self, volume: str | None, place: dict[str, Any]) -> Iterator[Transport]:
        """Yield a transport to a storage pod that belongs to no job."""
        with self._start_storage_pod(PodRecord("", 0, 0, time.time(), volume, place=place)).kept_alive() as transport:
            yield transport

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> None:
        mirror, submission = Mirror(record.folder), plan.submission
        with mirror.lock(wait=True):
            if not submissions.claim(mirror.folder, submission, token):
                raise Unconfirmed(submissions.DROPPED)
            self._schedule.reset()
            failure = None
            for count, shard in enumerate(submission.shards or range(mirror.job.shards)):
                name = paths.unique_name(record.id, submission.number, shard)
                pod_record = PodRecord(name, submission.number, shard, time.time(), rate=plan.rate)
                pod_record.budget = submission.settings.budget or 0.0
                try:
                    if failure:  # The remaining shards would fail in the same way.
                        self._close(mirror, pod_record, failure)
                    else:
                        self._launch(mirror, plan, pod_record, secrets)
                except Unreachable as error:
                    raise Unconfirmed(str(error)) from None
                except GpuhopError as error:
                    if not count:
                        submissions.withdraw(mirror.folder, submission.number)
                        raise
                    self._close(mirror, pod_record, Outcome("failed", str(error)))
                    log.warning(f"only {count} of the pods were available. `resume` submits the rest: {error}")
                failure = pod_record.failure_outcome if pod_record.is_closed else None
                mirror.save(pod_record)
                self._sync_other_shards(mirror, pod_record)

    def status(self, records: Sequence[Record], is_polling: bool = False) -> list[Status]:
        """Return what the mirrors say. Only `reconcile` brings them up to date."""
        return [states.status_of(record, self.service) for record in records]

    def reconcile(self, records: Sequence[Record], is_polling: bool = False) -> list[Status]:
        self._is_following = is_polling
        mirrors = [Mirror(record.folder) for record in records]
        errors = self._refresh(mirrors, may_reuse=is_polling and not self._schedule.is_due)
        if errors and is_polling:
            raise next(iter(errors.values()))
        self.connections.close_stale_storage()
        statuses = []
        for status in self.status(records):
            if error := errors.get(status.record.id):
                status = status._replace(
                    state="unknown", reason=str(error), cause=None, is_unreadable=True, is_final=False
                )
            statuses.append(status)
        return statuses

    def store(self, record: Record) -> JobStore:
        return MirrorStore(self, record)

    def platform(self) -> Platform:
        return Platform(0, 0, ["amd64"])  # A rented machine's volumes are owned by root.

    def cancel(self, status: Status, grace: float) -> None:
        mirror = Mirror(status.record.folder)
        newest = {pod_record.shard: pod_record.submission for pod_record in mirror.pod_records()}
        for number in {status.submission, *(newest[shard] for shard in status.needs_submit if shard in newest)}:
            submissions.mark_cancelled(mirror.folder, number)
        with mirror.lock(wait=True):
            for pod_record in mirror.open_records():
                submissions.mark_cancelled(mirror.folder, pod_record.submission)
                is_running = pod_record.state in ("running", "unknown") and not pod_record.awaits_capsule
                if not (is_running and self._deliver_cancel(mirror, pod_record)):
                    self._drop(mirror, pod_record)

        # Once the runner has stopped, the time that its files take to arrive does not count.
        def has_ended() -> bool:
            if mirror.open_records():
                self.reconcile([status.record], is_polling=True)
            return not mirror.open_records()

        wait_until(has_ended, grace + 20, 0.2)
        with mirror.lock(wait=True):
            for pod_record in mirror.open_records():
                self._drop(mirror, pod_record)

    def _deliver_cancel(self, mirror: Mirror, pod_record: PodRecord) -> bool:
        """Ask a pod to stop, a few times if need be, and tell whether it could be reached."""
        errors = []

        def ask() -> bool:
            try:
                self._ask_to_stop(mirror, pod_record)
            except GpuhopError as error:
                errors.append(error)
                return False
            return True

        if retry(ask, 4, Backoff(1.0, 4.0, factor=2)):
            return True
        loss = "" if pod_record.is_durable else ", and the files that it keeps go with it"
        log.warning(f"the pod of job {mirror.id} is ended with no time to save{loss}, since {errors[-1]}")
        return False

    def _spec(self, mirror: Mirror, pod_record: PodRecord) -> PodSpec:
        return PodSpec(
            name=pod_record.name,
            service=self.service,
            folder=f"{self.storage_root()}/jobs/{mirror.id}",
            submission=pod_record.submission,
            shard=pod_record.shard,
            capsule=f"{control_folder(pod_record.name)}/capsule",
            is_durable=pod_record.is_durable,
            linger=request.linger(self._config),
        )

    def _refresh(self, mirrors: Sequence[Mirror], may_reuse: bool, may_rent: bool = True) -> dict[str, GpuhopError]:
        """Lock and update the mirrors that have open records, and return the errors of single jobs, by id.

        A mirror that another command has locked is skipped. `may_reuse` allows the service's last answer to be used
        again, and `may_rent` allows a storage pod to be started.
        """
        with contextlib.ExitStack() as locks:
            unfinished = [
                mirror for mirror in mirrors if any(not pod_record.is_closed for pod_record in mirror.pod_records())
            ]
            locked = [mirror for mirror in unfinished if locks.enter_context(mirror.lock(wait=False))]
            pairs = [
                (mirror, pod_record)
                for mirror in locked
                for pod_record in mirror.pod_records()
                if not pod_record.is_closed
            ]
            return self._refresh_locked(pairs, may_reuse, may_rent)

    def _refresh_locked(
        self, pairs: list[tuple[Mirror, PodRecord]], may_reuse: bool, may_rent: bool
    ) -> dict[str, GpuhopError]:
        """Do the work of `_refresh` for records whose mirrors the caller has locked."""
        before, errors = copy.deepcopy([pod_record for _, pod_record in pairs]), {}
        if pairs and not (may_reuse and all(pod_record.name in self._pod_states for _, pod_record in pairs)):
            self._pod_states = self._query([pod_record for _, pod_record in pairs])
            self._schedule.record_query()
        for (mirror, pod_record), former in zip(pairs, before, strict=True):
            try:
                self._reconcile_pod(mirror, pod_record, may_rent)
            except GpuhopError as error:
                errors[mirror.id] = error
            finally:
                if pod_record != former:
                    mirror.save(pod_record)
        return errors

    def _sync_other_shards(self, mirror: Mirror, launching: PodRecord) -> None:
        """Update a job's other shards while one is being launched.

        They may have finished, and be waiting to be collected.
        """
        if launching.shard and time.monotonic() - self._synced_at > _SYNC_SECONDS:
            others = [
                (mirror, pod_record)
                for pod_record in mirror.pod_records()
                if not pod_record.is_closed and pod_record.name != launching.name
            ]
            with contextlib.suppress(GpuhopError):
                self._refresh_locked(others, may_reuse=not self._schedule.is_due, may_rent=False)
            self._synced_at = time.monotonic()

    def _reconcile_pod(self, mirror: Mirror, pod_record: PodRecord, may_rent: bool) -> None:
        """Update one record from the service's last answer. If its pod has ended, clean up and close it."""
        native = self._pod_states.get(pod_record.name)
        if native is None and pod_record.native_id is None:
            pod_record.state = "ended"
            if time.time() - pod_record.asked > LATE_ARRIVAL_SECONDS:
                self._drop(mirror, pod_record)
            return
        native = native or PodState(pod_record.native_id, "ended")
        pod_record.native_id = native.native_id
        is_superseded = any(
            n.shard == pod_record.shard and n.submission > pod_record.submission for n in mirror.pod_records()
        )
        if is_superseded and native.state != "ended":
            log.info(f"{pod_record.name} turned up after its job had been resumed, and is being ended")
            self._drop(mirror, pod_record)
            return
        native = self._sync(mirror, pod_record, native)
        pod_record.set_state(native.state, native.reason, native.cause)
        pod_record.has_started = pod_record.has_started or native.has_started
        if native.state == "running" and (unsent := mirror.unsent_changes(pod_record)):
            with contextlib.suppress(GpuhopError):  # The next poll tries again.
                self.connections.to_pod(pod_record).send_changes(mirror, unsent)
        if native.state != "ended":
            return
        if native.failure and not pod_record.failure:
            pod_record.fail(native.failure)
        pod_record.ended = pod_record.ended or native.ended or min(time.time(), pod_record.deadline or time.time())
        self._clean_up(pod_record, native)
        if (
            pod_record.is_durable
            and pod_record.has_started
            and (pod_record.has_gaps or not mirror.has_result(pod_record))
        ):
            if not may_rent:
                return
            self._read_storage(mirror, pod_record)
        if not native.ended and (exit_manifest := mirror.exit_manifest(pod_record)) and pod_record.is_durable:
            pod_record.ended = min(pod_record.ended, exit_manifest.time + _SHUTDOWN_SECONDS)
        self._close(mirror, pod_record)

    def _read_storage(self, mirror: Mirror, pod_record: PodRecord) -> None:
        """Complete the mirror from the volume of a pod that has ended."""
        try:
            storage = self.storage(pod_record)
            storage.catch_up(mirror, pod_record)
            self._collect(mirror, pod_record, storage)
        except GpuhopError as error:
            if not mirror.has_result(pod_record):
                raise Unreachable(f"its pod has ended, and its result cannot be read from storage: {error}") from None
            log.warning(f"parts of the logs of job {mirror.id} are only on its storage: {error}")

    def _collect(self, mirror: Mirror, pod_record: PodRecord, storage: Storage) -> None:
        """Download the kept files while they are available. Large ones that are safe on a volume wait for `fetch`."""
        missing = mirror.missing_files(pod_record)
        size = sum(missing.values())
        if size > _LARGE_BYTES and not pod_record.is_durable:
            log.info(f"collecting {show_size(size)} from the pod of job {mirror.id}, before it goes")
        if missing and (size <= _LARGE_BYTES or not pod_record.is_durable):
            storage.gather(mirror, None)

    def _drop(self, mirror: Mirror, pod_record: PodRecord, failure: Outcome | None = None) -> None:
        """Terminate the pod, and close its record."""
        self._end(pod_record)
        self._close(mirror, pod_record, failure)

    def _close(self, mirror: Mirror, pod_record: PodRecord, failure: Outcome | None = None) -> None:
        """Mark the record as ended and closed, disconnect from its pod, and save it."""
        pod_record.state, pod_record.is_closed, pod_record.ended = "ended", True, pod_record.ended or time.time()
        if failure:
            pod_record.fail(failure)
        self.connections.close_pod(pod_record)
        mirror.save(pod_record)
