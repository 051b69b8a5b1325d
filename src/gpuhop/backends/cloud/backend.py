"""This backend rents an instance from any `Provider` for each shard, and gives it its job over SSH."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence

from ...model.log import log
from ...model.status import Record
from ...model.target import Target
from ...remote.gpus.capacity import Capacity
from ...remote.jobdir import file_access, paths, submissions
from ...remote.jobdir.pod_spec import PodSpec, control_folder
from ...remote.jobdir.result import Outcome
from ...remote.jobdir.spec import Job, Submission
from ...remote.pod import watchdog
from ...remote.system import files, formatting
from ...remote.system.backoff import Backoff
from ...remote.system.causes import Cause
from ...remote.system.errors import GpuhopError
from ...transport import Unreachable, bundle
from .. import load_class
from ..base import Access, HealthCheck, Plan
from ..pods import request
from ..pods.backend import LATE_ARRIVAL_SECONDS, PodBackend, PodState
from ..pods.connection import PodConnection
from ..pods.mirror import Mirror, PodRecord
from . import instances, planning, rentals, ssh, storage_pod
from .provider import Instance, InstanceRequest, NoAddress, Provider, SoldOut, SshAddress, Unanswered, Volume

_LOG_LINES = 50
_HOSTS_TO_TRY = 3


class CloudBackend(PodBackend):
    """A `CloudBackend` rents, follows and ends instances through its target's `Provider`."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        assert self.kind.provider
        self._provider: Provider = load_class(self.kind.provider, "gpuhop.backends.cloud")(target)
        self.service = self._provider.title
        self._proposed: Volume | None = None
        self._followed: set[str] = set()  # The pods that this command has read from.

    def storage_root(self) -> str:
        return ssh.root(self._provider)

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        plan = planning.plan(self._provider, job, submission, self._proposed)
        self._proposed = plan.placement.volume
        return plan

    def has_lasting_storage(self) -> bool:
        return "volume_size" in self._config or self._provider.find_volume() is not None

    def capacity(self) -> Capacity:
        return self._provider.capacity()

    def health_checks(self) -> list[HealthCheck]:
        return planning.health_checks(self._provider)

    def end_leftovers(self, names: Sequence[str]) -> None:
        found = [rental for rental in map(rentals.find, names) if rental]
        mirrors = [Mirror(folder) for folder in {each.folder for each in found} if folder and os.path.isdir(folder)]
        # A pod with an open record is left to the refresh, which also records how it ended.
        open_names = {pod_record.name for mirror in mirrors for pod_record in mirror.open_records()}
        others = [
            rental
            for rental in found
            if rental.name not in open_names and (rental.folder or not submissions.may_be_alive(rental.renter))
        ]
        self._is_following = False
        with self._provider.short_timeouts():
            errors = self._refresh(mirrors, may_reuse=False, may_rent=False)
            listed = self._provider.instances() if others else []
            for rental in others:
                for instance in (instance for instance in listed if instance.name == rental.name):
                    self._end_leftover(instance, "has no job")
                rentals.close_rental(rental.name, even_if_unclear=time.time() - rental.time > LATE_ARRIVAL_SECONDS)
        if errors:
            raise next(iter(errors.values()))

    # Starting a shard.

    def _launch(self, mirror: Mirror, plan: Plan, pod_record: PodRecord, secrets: Mapping[str, str]) -> None:
        choice: planning.Choice = plan.placement
        pod_record.volume = instances.ensure_volume(self._provider, choice.volume).id if choice.volume else None
        pod_record.place = {"account": self._provider.account(), "datacenters": choice.datacenters}
        spec = self._spec(mirror, pod_record)
        markers = [f"{spec.folder}/{paths.pod_spec(spec.submission, spec.shard)}"] if pod_record.volume else []
        pod_record.awaits_capsule = True
        mirror.save(pod_record)
        rentals.open_rental(pod_record.name, self.target, mirror.folder)
        try:
            wanted = InstanceRequest(
                pod_record.name, plan.container or "", pod_record.volume, pod_record.budget, markers
            )
            for tries_left in reversed(range(_HOSTS_TO_TRY)):
                instance = self._rent_when_in_stock(mirror, pod_record, plan, wanted)
                if instance is None:
                    self._close(mirror, pod_record)
                    return
                self._record_instance(pod_record, instance)
                try:
                    self._send_job(mirror, pod_record, instance, spec, secrets)
                    return
                except NoAddress:
                    if not tries_left:
                        raise
                budget = self._give_up_host(mirror, pod_record, instance)
                wanted = wanted._replace(budget=budget, given_up=pod_record.place["given_up"])
        except GpuhopError as error:
            if pod_record.native_id is None and not pod_record.spent:
                rentals.close_rental(pod_record.name)
                raise
            failure = Outcome("failed", f"{error}. The pod has been ended")
            if pod_record.native_id and time.time() > pod_record.deadline:
                reason = "the cost limit was reached before the pod came up. The pod has been ended"
                failure = Outcome("timeout", reason, Cause.COST_LIMIT)
            self._drop(mirror, pod_record, failure)
        except KeyboardInterrupt:
            self._drop(
                mirror, pod_record, Outcome("cancelled", "the command that was starting its pod was interrupted")
            )
            log.info(f"the pod that job {mirror.id} was waiting for is given up. `gpuhop resume` asks again")
            raise

    def _give_up_host(self, mirror: Mirror, pod_record: PodRecord, instance: Instance) -> float:
        """End an instance that has no address, ready the record for another, and return the budget that is left."""
        log.info(f"pod {instance.id} has no public address, so it is ended and another is rented")
        self._provider.terminate(instance.id)
        pod_record.spent = pod_record.cost
        pod_record.native_id = pod_record.began = None
        pod_record.place.setdefault("given_up", []).append(instance.id)
        mirror.save(pod_record)
        rentals.open_rental(pod_record.name, self.target, mirror.folder)
        return pod_record.budget - pod_record.spent

    def _rent_when_in_stock(
        self, mirror: Mirror, pod_record: PodRecord, plan: Plan, wanted: InstanceRequest
    ) -> Instance | None:
        """Rent an instance, trying for as long as --wait-for-stock says. Return None if the job is cancelled."""
        settings, offers, datacenters = plan.submission.settings, plan.placement.offers, plan.placement.datacenters
        longest_wait = settings.wait_for_stock or 0
        until, backoff = time.monotonic() + longest_wait, Backoff(1.5, 30.0)
        while not mirror.is_cancelled(pod_record):
            pod_record.asked = time.time()
            mirror.save(pod_record)
            try:
                return instances.rent(self._provider, wanted, offers)
            except SoldOut as error:
                if time.monotonic() >= until:
                    advice = "" if longest_wait else ". To keep trying, add --wait-for-stock 2h"
                    raise GpuhopError(f"{plan.description} could not be had: {error}{advice}") from None
            if pod_record.cause is Cause.STARTING:
                pod_record.set_state("queued", "waiting for stock")
                log.info(f"it is sold out, so this command waits for up to {formatting.duration(longest_wait)}")
            time.sleep(max(min(backoff.next_pause(), until - time.monotonic()), 0))
            self._sync_other_shards(mirror, pod_record)
            offers = []
            with contextlib.suppress(Unanswered):
                offers = self._provider.offers(settings, datacenters).within(datacenters)
            rentals.open_rental(pod_record.name, self.target, mirror.folder)
        rentals.close_rental(pod_record.name, even_if_unclear=True)
        return None

    def _record_instance(self, pod_record: PodRecord, instance: Instance) -> None:
        """Store the instance's id and price in the record, and the time at which its budget runs out."""
        pod_record.native_id, pod_record.began = instance.id, pod_record.asked
        pod_record.rate = instance.rate or pod_record.rate
        paid = instances.paid_seconds(
            self._provider, pod_record.budget - pod_record.spent, pod_record.rate, instance.disk_gb
        )
        pod_record.deadline = pod_record.asked + paid

    def _send_job(
        self, mirror: Mirror, pod_record: PodRecord, instance: Instance, spec: PodSpec, secrets: Mapping[str, str]
    ) -> None:
        """Wait for the instance to come up, and upload the runner, the job archive and the pod spec."""

        def may_wait() -> bool:
            self._sync_other_shards(mirror, pod_record)
            return time.time() < pod_record.deadline and not mirror.is_cancelled(pod_record)

        where = instance.datacenter or "a datacenter"
        pod_record.set_state("queued", f"its pod is starting in {where}")
        mirror.save(pod_record)
        log.info(f"rented pod {instance.id} in {where} at {formatting.money(pod_record.rate)} an hour; waiting for it")
        connection, address = ssh.wait_and_connect(self._provider, instance, may_wait)
        pod_record.place["address"] = list(address)
        folder = control_folder(pod_record.name)
        connection.send(f"{folder}/runner.pyz", bundle.shrink(f"{mirror.folder}/{paths.RUNNER}"))
        connection.send_archive(mirror, spec.capsule or "", mirror.must_send_outputs(pod_record))
        spec = spec._replace(deadline=pod_record.deadline + self._provider.clock_skew())
        pod_record.has_started = True
        pod_record.set_state("running", None)
        mirror.save(pod_record)
        with contextlib.suppress(Unreachable):  # The next query tells whether it arrived.
            connection.send(f"{folder}/order", files.pack({**spec._asdict(), "secrets": dict(secrets)}))
        pod_record.awaits_capsule = False
        self.connections.add(connection)

    # Following a shard.

    def _query(self, pod_records: Sequence[PodRecord]) -> dict[str, PodState]:
        listed, found = self._provider.instances(), {}
        for pod_record in pod_records:
            given_up = pod_record.place.get("given_up", [])  # The list may lag.
            same_name = [each for each in reversed(listed) if each.name == pod_record.name and each.id not in given_up]
            instance = next((each for each in same_name if pod_record.native_id in (None, each.id)), None)
            if instance is None and pod_record.native_id:
                if pod_record.place["account"] != self._provider.account() and time.time() < pod_record.deadline:
                    raise Unreachable(
                        f"it was rented with another {self._provider.key_name}, and this one does not show it"
                    )
                instance = self._provider.instance(pod_record.native_id)  # The list may lag.
            for duplicate in (each for each in same_name if each is not instance):
                self._end_leftover(duplicate, "was a duplicate")
            if instance or pod_record.native_id:
                state = "running" if instance and not instance.is_stopped else "ended"
                native_id = instance.id if instance else pod_record.native_id
                found[pod_record.name] = PodState(native_id, state, has_started=False, detail=instance)
        return found

    def _sync(self, mirror: Mirror, pod_record: PodRecord, native: PodState) -> PodState:
        instance: Instance | None = native.detail
        if instance and pod_record.began is None:
            self._record_instance(pod_record, instance)
        if instance is None or instance.is_terminated:
            return native
        if native.state == "ended":
            self._end_leftover(instance, "had stopped")
            return native
        try:
            phase = self._read_from(mirror, pod_record) if pod_record.has_started else "waiting"
        except Unreachable as error:
            if self._has_nothing_left(pod_record, error):
                self._end_leftover(instance, "had not ended itself")
                return native._replace(state="ended", ended=time.time())
            if time.time() < pod_record.deadline:
                return self._state_if_unreachable(pod_record, native, error)
            phase = "overdue"
        manifest = mirror.exit_manifest(pod_record)
        is_job_overdue = pod_record.awaits_capsule or time.time() - pod_record.asked > request.boot_time(
            self.target.settings
        )
        if phase == "overdue":
            pod_record.last_words, pod_record.ending_cause = "its pod is past its cost limit", Cause.COST_LIMIT
            self._end_leftover(instance, "is past its cost limit")
        elif phase == "waiting" and is_job_overdue:
            pod_record.last_words = "its pod was never given its job"
            self._end_leftover(instance, "was never given its job")
        elif phase == "ending" and manifest and time.time() + self._provider.clock_skew() - manifest.time > 1:
            self._end_leftover(instance, "had not ended itself")
        elif phase == "ending" or manifest:
            self._provider.terminate(instance.id)
        else:
            pod_record.awaits_capsule = False
            return native
        return native._replace(state="ended", ended=time.time())

    def _read_from(self, mirror: Mirror, pod_record: PodRecord) -> str:
        """Bring the mirror up to date over SSH, and return what the pod is doing: waiting, running or ending."""
        connection = self.connections.to_pod(pod_record)
        phase = connection.phase()
        connection.catch_up(mirror, pod_record, from_start=pod_record.name not in self._followed)
        self._followed.add(pod_record.name)
        if mirror.exit_manifest(pod_record):
            self._collect(mirror, pod_record, connection)
        elif phase == "ending":
            tail = connection.transport.call(file_access.read, f"{control_folder(pod_record.name)}/log", -500) or b""
            last_line = "".join(tail.decode(errors="replace").splitlines()[-1:])
            pod_record.last_words = last_line or "its container was restarted"
        return phase

    def _has_nothing_left(self, pod_record: PodRecord, error: Unreachable) -> bool:
        """Tell whether an unreachable pod has finished, and holds no result that ending it would lose."""
        # A new host key is that of a restarted container, whose disk has been wiped.
        is_empty = pod_record.is_durable or "Host key verification failed" in str(error)
        if not is_empty or pod_record.name in self._followed:
            return False
        return any(
            watchdog.CANNOT_END in line for line in self._provider.log_tail(pod_record.native_id or "", _LOG_LINES)
        )

    def _state_if_unreachable(self, pod_record: PodRecord, native: PodState, error: Unreachable) -> PodState:
        """Return the state to report for a pod that is listed as running but cannot be reached."""
        if pod_record.name not in self._followed:
            return native._replace(state="unknown", reason=f"its pod runs, but {error}")
        self._followed.discard(pod_record.name)  # It has probably just ended itself.
        self._schedule.reset()
        return native

    def _connect(self, pod_record: PodRecord) -> PodConnection:
        # A list of instances may have no addresses, so the last one that worked is tried first.
        # The first release stored none under this key, so the provider is asked.
        name, instance_id = pod_record.name, pod_record.native_id or ""
        known = SshAddress(*pod_record.place["address"]) if "address" in pod_record.place else None
        failure = Unreachable("it has no public address")
        if known:
            try:
                return ssh.connect(self._provider, name, instance_id, known)
            except Unreachable as error:
                failure = error
        instance = self._provider.instance(instance_id)
        if instance is None or instance.address is None or instance.address == known:
            raise failure
        connection = ssh.connect(self._provider, name, instance_id, instance.address)
        pod_record.place["address"] = list(instance.address)
        return connection

    # Ending a shard.

    def _clean_up(self, pod_record: PodRecord, native: PodState) -> None:
        rentals.close_rental(pod_record.name)

    def _end(self, pod_record: PodRecord) -> None:
        if pod_record.native_id:
            self._provider.terminate(pod_record.native_id)
        else:
            for instance in instances.named(self._provider, pod_record.name):
                self._provider.terminate(instance.id)
        rentals.close_rental(pod_record.name)

    def _end_leftover(self, instance: Instance, why: str) -> None:
        """End an instance that should have been gone, and tell the user."""
        self._provider.terminate(instance.id)
        billing = f", and was billing {formatting.money(instance.rate)} an hour" if instance.rate else ""
        log.critical(f"ended the leftover pod {instance.id} ({instance.name}), which {why}{billing}")

    # Reaching the volume.

    def _volumes(self) -> list[request.Mount]:
        return [request.Mount(self._provider.volume_name(), self._provider.mount)]

    def _access(self, is_written: bool) -> Access:
        volume = storage_pod.volume_for_copy(self._provider, is_written)
        place = {"datacenters": [volume.datacenter]}
        return Access(
            lambda: self._storage_pod_transport(instances.ensure_volume(self._provider, volume).id, place),
            storage_pod.cost_lines(self._provider, volume),
        )

    def _start_storage_pod(self, pod_record: PodRecord) -> PodConnection:
        return storage_pod.start(self._provider, pod_record.volume, pod_record.place["datacenters"])
