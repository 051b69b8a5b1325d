"""A backend whose pods share no folder with the client, which therefore keeps a mirror of each job."""

import atexit
import contextlib
import copy
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ...model import notices
from ...model.capabilities import Can
from ...model.parsers import show_size
from ...model.status import Record, Status
from ...model.target import Target
from ...remote.jobdir import paths, shard_state, submissions
from ...remote.jobdir.pod_spec import PodSpec, control_folder
from ...remote.jobdir.spec import Settings
from ...remote.system.errors import GpuhopError
from ...transport import Transport, Unreachable
from ...transport.home import home
from ...transport.local import LocalTransport
from .. import state as verdict
from ..base import Access, Backend, Pacer, Plan
from ..state import Outcome
from . import request, states, volumes
from .connection import PodConnection, Storage
from .mirror import Mirror, PodRecord

LATE_ARRIVAL_SECONDS = 3600.0  # How long a request that got no answer may still turn into a pod.
_SYNC_SECONDS = 2.0
_LAST_MOMENTS_SECONDS = 5.0  # From a pod's last word to the end of its bill.
_LARGE_BYTES = 64 << 20


class PodState(NamedTuple):
    """What the service says of one shard's submission."""

    native_id: str | None
    state: str  # queued, running or ended
    reason: str | None = None
    failure: Outcome | None = None
    has_started: bool = True
    detail: Any = None  # The backend's own.
    ended: float | None = None  # If that is known.
    is_stuck: bool = False  # It counts as ended, and the service would keep it for ever.


class PodBackend(Backend):
    runs_pods = True
    is_mirrored = True
    service: ClassVar[str]
    shares_storage: ClassVar[bool] = False  # Whether other users' pods can mount a job's volume.

    def __init__(self, target: Target) -> None:
        self.target = target
        self.transport = LocalTransport(f"{home()}/mirrors", None)
        self._config = target.settings
        self._pacer = Pacer()
        self._pod_states: dict[str, PodState] = {}
        self._connections: dict[str, PodConnection] = {}
        self._storage_pods: dict[str, PodConnection] = {}
        self._is_following = False
        self._synced_at = 0.0
        atexit.register(self._leave)

    # What each service does in its own way.

    def _launch(self, mirror: Mirror, plan: Plan, pod_record: PodRecord, secrets: Mapping[str, str]) -> None:
        """Saves the note before it asks. Raises Unreachable if the answer is unclear."""
        raise NotImplementedError

    def _query(self, pod_records: Sequence[PodRecord]) -> dict[str, PodState]:
        """By name, of those that the service knows."""
        raise NotImplementedError

    def _sync(self, mirror: Mirror, pod_record: PodRecord, native: PodState) -> PodState:
        """Take in what the pod has to tell. Returns the sighting as it is after that."""
        raise NotImplementedError

    def _connect(self, pod_record: PodRecord) -> PodConnection:
        """A session in the pod that runs."""
        raise GpuhopError(f"{self.service} lets no client into a running job")

    def _start_storage_pod(self, pod_record: PodRecord) -> PodConnection:
        """A session in a small pod that has the job's storage."""
        raise NotImplementedError

    def _volumes(self) -> list[request.Mount]:
        """What such a pod has mounted."""
        return [request.Mount(self._config.get("volume", "gpuhop"), self.storage_root())]

    def _access(self, is_written: bool) -> Access:
        place = {"image": request.image(Settings(), self._config)}
        terms = [("machine", "a small one without GPUs, for as long as the copy takes")]
        return Access(
            lambda: self._storage_pod_transport(self._volumes()[-1].source, place),
            terms * (Can.PAID in self.capabilities),
        )

    def _end(self, pod_record: PodRecord) -> None:
        """Have the service drop it, now."""
        raise NotImplementedError

    def _clean_up(self, pod_record: PodRecord, native: PodState) -> None:
        """After it has ended."""

    def _ask_to_stop(self, mirror: Mirror, pod_record: PodRecord) -> None:
        self._connection(pod_record).cancel(mirror, pod_record)

    def _storage(self, pod_record: PodRecord) -> Storage:
        key = str(pod_record.volume)
        if key in self._storage_pods and self._storage_pods[key].is_stale:
            self._storage_pods.pop(key).close()
        if key not in self._storage_pods:
            self._storage_pods[key] = self._start_storage_pod(pod_record)
        self._storage_pods[key].phase()
        return self._storage_pods[key]

    # What they share.

    def locate(self, typed: list[str], base: str | None) -> list[tuple[str, bool]]:
        return request.locate(typed, base)

    def access(self, path: str, is_written: bool) -> Access:
        volumes.check_lasts(self.target.name, path, self._volumes(), is_written)
        return self._access(is_written)

    @contextlib.contextmanager
    def _storage_pod_transport(self, volume: str | None, place: dict[str, Any]) -> Iterator[Transport]:
        """A small pod that has the storage, for no job."""
        with self._start_storage_pod(PodRecord("", 0, 0, time.time(), volume, place=place)).kept_alive() as transport:
            yield transport

    def submit(self, record: Record, plan: Plan, secrets: Mapping[str, str], force: bool, token: str) -> str | None:
        mirror, submission = Mirror(record.folder), plan.submission
        with mirror.lock(wait=True):
            if not submissions.claim(mirror.folder, submission.to_json(), token):
                return "the connection dropped while it was being submitted"
            self._pacer.hurry()
            failure = None
            for count, shard in enumerate(submission.shards or range(mirror.job.shards)):
                name = paths.unique_name(record.id, submission.number, shard)
                pod_record = PodRecord(name, submission.number, shard, time.time(), rate=plan.rate)
                pod_record.budget = submission.settings.budget or 0.0
                try:
                    if failure:  # The rest would fare no better.
                        self._close(mirror, pod_record, failure)
                    else:
                        self._launch(mirror, plan, pod_record, secrets)
                except Unreachable as error:
                    return str(error)
                except GpuhopError as error:
                    if not count:
                        submissions.withdraw(mirror.folder, submission.number)
                        raise
                    self._close(mirror, pod_record, Outcome("failed", str(error)))
                    notices.say(f"warning: only {count} of the pods could be had. `resume` submits the rest: {error}")
                failure = Outcome(*pod_record.failure) if pod_record.is_closed and pod_record.failure else None
                mirror.save(pod_record)
                self._sync_other_shards(mirror, pod_record)
        return None

    def status(self, records: Sequence[Record], patiently: bool = False) -> list[Status]:
        mirrors = [Mirror(record.folder) for record in records]
        self._is_following = patiently
        troubles = self._refresh(mirrors, may_reuse=patiently and not self._pacer.is_due)
        if troubles and patiently:
            raise next(iter(troubles.values()))
        for key in [key for key, helper in self._storage_pods.items() if helper.is_stale]:
            self._storage_pods.pop(key).close()
        surveys = shard_state.survey([mirror.folder for mirror in mirrors])
        statuses = [self._judge(*each) for each in zip(records, mirrors, surveys, strict=True)]
        return [
            status._replace(state="unknown", reason=str(troubles[status.record.id]), is_unreadable=True, is_final=False)
            if status.record.id in troubles
            else status
            for status in statuses
        ]

    def cancel(self, status: Status, grace: float) -> None:
        mirror = Mirror(status.record.folder)
        newest = {pod_record.shard: pod_record.submission for pod_record in mirror.pod_records()}
        for number in {status.submission, *(newest[shard] for shard in status.needs_submit if shard in newest)}:
            submissions.mark_cancelled(mirror.folder, number)
        with mirror.lock(wait=True):
            for pod_record in (pod_record for pod_record in mirror.pod_records() if not pod_record.is_closed):
                submissions.mark_cancelled(mirror.folder, pod_record.submission)
                is_at_work = pod_record.state in ("running", "unknown") and not pod_record.awaits_capsule
                if not (is_at_work and self._has_heard_cancel(mirror, pod_record)):
                    self._drop(mirror, pod_record)
        # Once the runner has stopped, the time that its files take to arrive does not count.
        deadline = time.monotonic() + grace + 20
        while any(not pod_record.is_closed for pod_record in mirror.pod_records()) and time.monotonic() < deadline:
            self.status([status.record], patiently=True)
            time.sleep(0.2)
        with mirror.lock(wait=True):
            for pod_record in (pod_record for pod_record in mirror.pod_records() if not pod_record.is_closed):
                self._drop(mirror, pod_record)

    def _has_heard_cancel(self, mirror: Mirror, pod_record: PodRecord) -> bool:
        for pause in (0, 1, 2, 4):
            time.sleep(pause)
            try:
                self._ask_to_stop(mirror, pod_record)
                return True
            except GpuhopError as error:
                why = error
        loss = "" if pod_record.is_durable else ", and the files that it keeps go with it"
        notices.say(f"warning: the pod of job {mirror.id} is ended with no time to save{loss}, since {why}")
        return False

    def gather(self, record: Record, globs: list[str] | None) -> list[str]:
        self.status([record])
        mirror, missed = Mirror(record.folder), []
        with mirror.lock(wait=True):
            pod_records = list(
                {pod_record.shard: pod_record for pod_record in mirror.pod_records() if pod_record.has_started}.values()
            )
            live = [
                pod_record for pod_record in pod_records if pod_record.state == "running" and not pod_record.is_closed
            ]
            unsure = [
                pod_record
                for pod_record in pod_records
                if globs or not mirror.exit_manifest(pod_record) or mirror.lacks(pod_record)
            ]
            lasting = [pod_record for pod_record in unsure if pod_record.is_durable and pod_record.has_started]
            for pod_record in live:
                missed += self._live_storage(pod_record).gather(mirror, globs)
            if lasting and not live:
                missed += self._storage(lasting[-1]).gather(mirror, globs)
            for pod_record in (
                pod_record for pod_record in unsure if pod_record.is_closed and not pod_record.is_durable
            ):
                missed += [] if globs else [name.removeprefix(f"{paths.CODE}/") for name in mirror.lacks(pod_record)]
                if globs:
                    notices.say("the pod is gone, and with no volume only the files that the job kept outlast it")
        return missed

    def enter(self, record: Record) -> tuple[Transport, str] | None:
        for pod_record in (
            pod_record for pod_record in Mirror(record.folder).pod_records() if pod_record.state == "running"
        ):
            with contextlib.suppress(GpuhopError):
                return self._connection(pod_record).transport, f"{self.storage_root()}/jobs/{record.id}"
        return None

    def is_private(self, record: Record) -> bool:
        mirror = Mirror(record.folder)
        if not self.shares_storage:
            return super().is_private(record)
        for pod_record in (
            pod_record for pod_record in mirror.pod_records() if pod_record.state == "running" and pod_record.is_durable
        ):
            with contextlib.suppress(GpuhopError):  # Then nothing can be read from it either.
                self._connection(pod_record).note_access(mirror)
        return not mirror.was_shared() and super().is_private(record)

    def has_unfetched(self, record: Record) -> bool:
        mirror = Mirror(record.folder)
        lasting = {
            pod_record.shard: pod_record
            for pod_record in mirror.pod_records()
            if pod_record.is_durable and pod_record.has_started
        }.values()
        more = any(
            (mirror.exit_manifest(pod_record) or {"has_more": True})["has_more"] or mirror.lacks(pod_record)
            for pod_record in lasting
        )
        return more or super().has_unfetched(record)

    def delete(self, record: Record, newest: int | None = None) -> None:
        mirror = Mirror(record.folder)
        pod_records = mirror.pod_records()
        for pod_record in pod_records:
            self._forget(pod_record)
        if lasting := [pod_record for pod_record in pod_records if pod_record.is_durable and pod_record.has_started]:
            self._storage(lasting[-1]).remove(mirror)
        super().delete(record, newest)

    def _forget(self, pod_record: PodRecord) -> None:
        """Remove what the service still shows of a job that has ended."""

    def _live_storage(self, pod_record: PodRecord) -> Storage:
        return self._connection(pod_record)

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

    def _connection(self, pod_record: PodRecord) -> PodConnection:
        if pod_record.name not in self._connections:
            self._connections[pod_record.name] = self._connect(pod_record)
        try:
            self._connections[pod_record.name].phase()
        except GpuhopError:
            del self._connections[pod_record.name]
            raise
        return self._connections[pod_record.name]

    def _refresh(self, mirrors: Sequence[Mirror], may_reuse: bool, may_rent: bool = True) -> dict[str, GpuhopError]:
        """Returns what went wrong with single jobs, by id."""
        with contextlib.ExitStack() as locks:
            busy = [
                mirror for mirror in mirrors if any(not pod_record.is_closed for pod_record in mirror.pod_records())
            ]
            ours = [mirror for mirror in busy if locks.enter_context(mirror.lock(wait=False))]
            pairs = [
                (mirror, pod_record)
                for mirror in ours
                for pod_record in mirror.pod_records()
                if not pod_record.is_closed
            ]
            return self._refresh_locked(pairs, may_reuse, may_rent)

    def _refresh_locked(
        self, pairs: list[tuple[Mirror, PodRecord]], may_reuse: bool, may_rent: bool
    ) -> dict[str, GpuhopError]:
        before, troubles = copy.deepcopy([pod_record for _, pod_record in pairs]), {}
        if pairs and not (may_reuse and all(pod_record.name in self._pod_states for _, pod_record in pairs)):
            self._pod_states = self._query([pod_record for _, pod_record in pairs])
            self._pacer.asked()
        for (mirror, pod_record), former in zip(pairs, before, strict=True):
            try:
                self._reconcile_pod(mirror, pod_record, may_rent)
            except GpuhopError as error:
                troubles[mirror.id] = error
            finally:
                if pod_record != former:
                    mirror.save(pod_record)
        return troubles

    def _sync_other_shards(self, mirror: Mirror, launching: PodRecord) -> None:
        """While one shard is launched, those before it may finish, and wait to be collected."""
        if launching.shard and time.monotonic() - self._synced_at > _SYNC_SECONDS:
            others = [
                (mirror, pod_record)
                for pod_record in mirror.pod_records()
                if not pod_record.is_closed and pod_record.name != launching.name
            ]
            with contextlib.suppress(GpuhopError):
                self._refresh_locked(others, may_reuse=not self._pacer.is_due, may_rent=False)
            self._synced_at = time.monotonic()

    def _reconcile_pod(self, mirror: Mirror, pod_record: PodRecord, may_rent: bool) -> None:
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
            notices.say(f"{pod_record.name} turned up after its job had been resumed, and is being ended")
            self._drop(mirror, pod_record)
            return
        native = self._sync(mirror, pod_record, native)
        pod_record.state, pod_record.reason = native.state, native.reason
        pod_record.has_started = pod_record.has_started or native.has_started
        if native.state != "ended":
            return
        pod_record.failure = pod_record.failure or (list(native.failure) if native.failure else None)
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
            pod_record.ended = min(pod_record.ended, exit_manifest["time"] + _LAST_MOMENTS_SECONDS)
        self._close(mirror, pod_record)

    def _read_storage(self, mirror: Mirror, pod_record: PodRecord) -> None:
        try:
            storage = self._storage(pod_record)
            storage.catch_up(mirror, pod_record)
            self._collect(mirror, pod_record, storage)
        except GpuhopError as error:
            if not mirror.has_result(pod_record):
                raise Unreachable(f"its pod has ended, and its result cannot be read from storage: {error}") from None
            notices.say(f"warning: parts of the logs of job {mirror.id} are only on its storage: {error}")

    def _collect(self, mirror: Mirror, pod_record: PodRecord, storage: Storage) -> None:
        """The kept files, while they can be had. Large ones that are safe on a volume wait for `fetch`."""
        kept = (mirror.exit_manifest(pod_record) or {}).get("kept", {})
        size = sum(kept[name][0] for name in mirror.lacks(pod_record))
        if size > _LARGE_BYTES and not pod_record.is_durable:
            notices.say(f"collecting {show_size(size)} from the pod of job {mirror.id}, before it goes")
        if mirror.lacks(pod_record) and (size <= _LARGE_BYTES or not pod_record.is_durable):
            storage.gather(mirror, None)

    def _drop(self, mirror: Mirror, pod_record: PodRecord, failure: Outcome | None = None) -> None:
        self._end(pod_record)
        self._close(mirror, pod_record, failure)

    def _close(self, mirror: Mirror, pod_record: PodRecord, failure: Outcome | None = None) -> None:
        pod_record.state, pod_record.is_closed, pod_record.ended = "ended", True, pod_record.ended or time.time()
        pod_record.failure = list(failure) if failure else pod_record.failure
        if connection := self._connections.pop(pod_record.name, None):
            connection.close()
        mirror.save(pod_record)

    def _judge(self, record: Record, mirror: Mirror, facts: dict[str, Any]) -> Status:
        pod_records = mirror.pod_records()
        for number, shard in enumerate(facts.get("shards", [])):
            shard["note"] = next(
                (n for n in pod_records if (n.submission, n.shard) == (shard["submission"], number)), None
            )
            shard["closing"] = shard["note"] and mirror.exit_manifest(shard["note"])
            shard["lacks"] = shard["note"] and not shard["note"].is_durable and mirror.lacks(shard["note"])
            shard["is_being_made"] = submissions.is_being_made(mirror.folder, shard["submission"])
        judge = functools.partial(states.judge, is_run=record.kind == "run", service=self.service)
        status = verdict.combine(record, facts, judge)
        verdicts = [judge(shard) for shard in facts.get("shards", [])]
        billing = [pod_record for pod_record in pod_records if pod_record.began and not pod_record.ended]
        return status._replace(
            is_elsewhere=False,
            is_final=status.has_ended
            and status.state != "lost"
            and all(pod_record.is_closed for pod_record in pod_records),
            cost=sum(pod_record.cost for pod_record in pod_records)
            if any(pod_record.rate for pod_record in pod_records)
            else None,
            rate=sum(pod_record.rate for pod_record in billing),
            committed=sum(max(pod_record.budget - pod_record.cost, 0.0) for pod_record in billing),
            needs_submit=tuple(number for number, each in enumerate(verdicts) if each.needs_submit),
        )

    def _leave(self) -> None:
        for connection in [*self._connections.values(), *self._storage_pods.values()]:
            connection.close()
