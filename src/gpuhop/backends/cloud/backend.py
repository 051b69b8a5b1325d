"""A pod for each shard, which is given its job over SSH, and ends itself."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence

from ...model import notices
from ...model.capabilities import Can
from ...model.status import Record
from ...model.target import Target
from ...remote.host import file_access
from ...remote.jobdir import paths, submissions
from ...remote.jobdir.pod_spec import PodSpec, control_folder
from ...remote.jobdir.spec import Job, Settings, Submission
from ...remote.pod import watchdog
from ...remote.system import files, formatting
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import Unreachable, bundle
from ..base import Access, HealthCheck, Plan
from ..pods import request
from ..pods.backend import LATE_ARRIVAL_SECONDS, PodBackend, PodState
from ..pods.connection import PodConnection
from ..pods.mirror import Mirror, PodRecord
from ..state import Outcome
from . import rentals as renting
from .rentals import InstanceRequest, SoldOut
from .runpod import catalog, provider
from .runpod.api import Api, NoAnswer
from .runpod.catalog import Offer, Volume

_STORAGE_POD_BUDGET = 0.25
_LOG_LINES = 50


def _storage_pod_budget(offers: list[Offer]) -> float:
    return max(_STORAGE_POD_BUDGET, 4 * offers[0].rate) if offers else 0.0


class RunpodBackend(PodBackend):
    capabilities = frozenset({Can.SHARDS, Can.RESOURCES, Can.PAID, Can.STOCK})
    tested_on = "a stand-in"
    service = "RunPod"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._api = Api(self._config)
        self._proposed: Volume | None = None
        self._followed: set[str] = set()

    def storage_root(self) -> str:
        return renting.ROOT

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        made = provider.plan(self._api, self.target, job, submission, self._proposed)
        self._proposed = made.placement.volume
        return made

    def health_checks(self) -> list[HealthCheck]:
        return provider.health_checks(self._api, self.target)

    def _launch(self, mirror: Mirror, plan: Plan, pod_record: PodRecord, secrets: Mapping[str, str]) -> None:
        placement: provider.Placement = plan.placement
        pod_record.volume = renting.ensure_volume(self._api, placement.volume).id if placement.volume else None
        pod_record.place = {"account": self._api.account, "datacenters": placement.datacenters}
        spec = self._spec(mirror, pod_record)
        marks = (
            [f"{spec.folder}/{paths.pod_spec(pod_record.submission, pod_record.shard)}"] if pod_record.volume else []
        )
        pod_record.awaits_capsule = True
        mirror.save(pod_record)
        renting.open_rental(pod_record.name, self.target, mirror.folder)
        try:
            wanted = InstanceRequest(pod_record.name, plan.container or "", pod_record.volume, pod_record.budget, marks)
            if pod := self._rent_patiently(mirror, pod_record, plan, wanted):
                self._note_pod(pod_record, pod)
                self._hand_over(mirror, pod_record, pod, spec, secrets)
            else:
                self._close(mirror, pod_record)
        except GpuhopError as error:
            if pod_record.native_id is None:
                renting.close_rental(pod_record.name)
                raise
            is_spent = time.time() > pod_record.deadline
            why = "the cost limit was reached before the pod came up" if is_spent else str(error)
            self._drop(
                mirror, pod_record, Outcome("timeout" if is_spent else "failed", f"{why}. The pod has been ended")
            )
        except KeyboardInterrupt:
            self._drop(
                mirror, pod_record, Outcome("cancelled", "the command that was starting its pod was interrupted")
            )
            notices.say(f"the pod that job {mirror.id} was waiting for is given up. `gpuhop resume` asks again")
            raise

    def _hand_over(
        self, mirror: Mirror, pod_record: PodRecord, pod: Json, spec: PodSpec, secrets: Mapping[str, str]
    ) -> None:
        def may_wait() -> bool:
            self._sync_other_shards(mirror, pod_record)
            return time.time() < pod_record.deadline and not mirror.is_cancelled(pod_record)

        where = pod["dataCenterId"] or "a datacenter"
        pod_record.reason = f"its pod is starting in {where}"
        mirror.save(pod_record)
        notices.say(f"rented pod {pod['id']} in {where} at {formatting.money(pod_record.rate)} an hour; waiting for it")
        connection, pod_record.place["ssh"] = renting.await_ssh(self._api, self.target, pod_record.name, pod, may_wait)
        connection.send(
            f"{control_folder(pod_record.name)}/runner.pyz", bundle.shrink(f"{mirror.folder}/{paths.RUNNER}")
        )
        connection.send_archive(mirror, spec.capsule or "", mirror.must_bring_outputs(pod_record))
        spec = spec._replace(deadline=pod_record.deadline + self._api.skew)
        pod_record.has_started, pod_record.state, pod_record.reason = True, "running", None
        mirror.save(pod_record)
        with contextlib.suppress(Unreachable):  # The next look tells whether it arrived.
            connection.send(
                f"{control_folder(pod_record.name)}/order", files.pack({**spec._asdict(), "secrets": dict(secrets)})
            )
        pod_record.awaits_capsule = False
        self._connections[pod_record.name] = connection

    def _rent_patiently(
        self, mirror: Mirror, pod_record: PodRecord, plan: Plan, wanted: InstanceRequest
    ) -> Json | None:
        """None if the job was cancelled meanwhile."""
        settings, offers = plan.submission.settings, plan.placement.offers
        until, pause = time.monotonic() + (settings.wait_for_stock or 0), 1.0
        while not mirror.is_cancelled(pod_record):
            pod_record.asked = time.time()
            mirror.save(pod_record)
            try:
                return renting.rent(self._api, self.target, wanted, offers)
            except SoldOut as error:
                if time.monotonic() >= until:
                    advice = "" if settings.wait_for_stock else ". To keep trying, add --wait-for-stock 2h"
                    raise GpuhopError(f"{plan.description} could not be had: {error}{advice}") from None
            if pod_record.reason == "starting":
                pod_record.reason = "waiting for stock"
                notices.say(
                    f"it is sold out, so this command waits for up to {formatting.duration(settings.wait_for_stock or 0)}"
                )
            time.sleep(max(min(pause := min(pause * 1.5, 30.0), until - time.monotonic()), 0))
            self._sync_other_shards(mirror, pod_record)
            offers = []
            with contextlib.suppress(NoAnswer):
                datacenters = plan.placement.datacenters
                offers = catalog.shelf(self._api, self._config, settings, datacenters).within(datacenters)
            renting.open_rental(pod_record.name, self.target, mirror.folder)
        renting.close_rental(pod_record.name, even_if_unclear=True)
        return None

    def _note_pod(self, pod_record: PodRecord, pod: Json) -> None:
        pod_record.native_id, pod_record.rate, pod_record.began = (
            pod["id"],
            pod["cost"] or pod_record.rate,
            pod_record.asked,
        )
        pod_record.deadline = pod_record.asked + renting.paid_seconds(
            pod_record.budget, pod_record.rate, pod["disk"] or 0
        )

    def _query(self, pod_records: Sequence[PodRecord]) -> dict[str, PodState]:
        listed, found = self._api.list("pods", "pods"), {}
        for pod_record in pod_records:
            pods = [pod for pod in reversed(listed) if pod["name"] == pod_record.name]
            pod = next((pod for pod in pods if pod_record.native_id in (None, pod["id"])), None)
            if pod is None and pod_record.native_id:
                if pod_record.place["account"] != self._api.account and time.time() < pod_record.deadline:
                    raise Unreachable("it was rented with another RUNPOD_API_KEY, and this one does not show it")
                pod = self._api.pod(pod_record.native_id)  # The list may lag.
            for double in (each for each in pods if each is not pod):
                self._end_loudly(double, "is a double")
            if pod or pod_record.native_id:
                is_over = pod is None or pod["status"] in renting.STOPPED
                native_id = pod["id"] if pod else pod_record.native_id
                found[pod_record.name] = PodState(native_id, "ended" if is_over else "running", None, None, False, pod)
        return found

    def _sync(self, mirror: Mirror, pod_record: PodRecord, native: PodState) -> PodState:
        pod: Json | None = native.detail
        if pod and pod_record.began is None:
            self._note_pod(pod_record, pod)
        if pod is None or pod["status"] == "TERMINATED":
            return native
        if native.state == "ended":
            self._end_loudly(pod, "had stopped")
            return native
        try:
            phase = self._attend(mirror, pod_record) if pod_record.has_started else "waiting"
        except Unreachable as error:
            if self._has_nothing_left(pod_record, error):
                self._end_loudly(pod, "had not ended itself")
                return native._replace(state="ended", ended=time.time())
            if time.time() < pod_record.deadline:
                return self._unreached(pod_record, native, error)
            phase = "overdue"
        exit_manifest = mirror.exit_manifest(pod_record)
        is_unserved = pod_record.awaits_capsule or time.time() - pod_record.asked > renting.boot_time(self.target)
        if phase == "overdue" or (phase == "waiting" and is_unserved):
            why = "is past its cost limit" if phase == "overdue" else "was never given its job"
            pod_record.last_words = f"its pod {why}"
            self._end_loudly(pod, why)
        elif phase == "ending" and exit_manifest and time.time() + self._api.skew - exit_manifest["time"] > 1:
            self._end_loudly(pod, "had not ended itself")
        elif phase == "ending" or exit_manifest:
            self._api.terminate(pod["id"])
        else:
            pod_record.awaits_capsule = False
            return native
        return native._replace(state="ended", ended=time.time())

    def _attend(self, mirror: Mirror, pod_record: PodRecord) -> str:
        """Returns what the pod is doing: waiting, running or ending."""
        connection = self._connection(pod_record)
        phase = connection.phase()
        connection.catch_up(mirror, pod_record, afresh=pod_record.name not in self._followed)
        self._followed.add(pod_record.name)
        if mirror.exit_manifest(pod_record):
            self._collect(mirror, pod_record, connection)
        elif phase == "ending":
            said = connection.transport.call(file_access.read, f"{control_folder(pod_record.name)}/log", -500) or b""
            pod_record.last_words = (
                "".join(said.decode(errors="replace").splitlines()[-1:]) or "its container was restarted"
            )
        return phase

    def _has_nothing_left(self, pod_record: PodRecord, error: Unreachable) -> bool:
        """Tell whether a pod that cannot be reached is done, and holds no result that would go with it.

        A new host key is that of a restarted container, whose disk has been wiped.
        """
        is_empty = pod_record.is_durable or "Host key verification failed" in str(error)
        if not is_empty or pod_record.name in self._followed:
            return False
        return any(watchdog.CANNOT_END in line for line in self._api.log_tail(pod_record.native_id or "", _LOG_LINES))

    def _unreached(self, pod_record: PodRecord, native: PodState, error: Unreachable) -> PodState:
        if pod_record.name not in self._followed:
            return native._replace(state="unknown", reason=f"its pod runs, but {error}")
        self._followed.discard(pod_record.name)  # It has probably just ended itself.
        self._pacer.hurry()
        return native

    def _clean_up(self, pod_record: PodRecord, native: PodState) -> None:
        renting.close_rental(pod_record.name)

    def _connect(self, pod_record: PodRecord) -> PodConnection:
        """The list of pods has no addresses, so the last one that worked is kept, and asked for again if it fails."""
        known = pod_record.place.get("ssh") or {}
        failure = Unreachable("it has no public address")
        try:
            if connection := self._connect_at(pod_record, known):
                return connection
        except Unreachable as error:
            failure = error
        current = renting.address(self._api.pod(pod_record.native_id or "") or {})
        if current != known and (connection := self._connect_at(pod_record, current)):
            pod_record.place["ssh"] = current
            return connection
        raise failure

    def _connect_at(self, pod_record: PodRecord, address: Json) -> PodConnection | None:
        connector = renting.connector(self.target, pod_record.name, address)
        if connector is None:
            return None
        connection = PodConnection(connector, pod_record.name, renting.ROOT)
        connection.phase()
        return connection

    def _volumes(self) -> list[request.Mount]:
        return [request.Mount(catalog.volume_name(self.target.name, self._config), renting.MOUNT)]

    def _access(self, is_written: bool) -> Access:
        volume = catalog.find_volume(self._api, self.target.name, self._config) or self._offer_volume(is_written)
        datacenters = [volume.datacenter]
        offers = catalog.shelf(self._api, self._config, Settings(gpus=0), datacenters).within(datacenters)
        if not offers:
            raise GpuhopError(f"no CPU pod is in stock in {volume.datacenter}, to reach the volume. Try again later")
        price = f"{formatting.money(offers[0].rate)} an hour, up to {formatting.money(_storage_pod_budget(offers))}"
        storage = volume.describe()
        if volume.id is None:
            storage = (
                f"a new volume will be created: {storage} until you delete it. This target's jobs will then run "
                "only there. Its `datacenters` and `volume_size` choose otherwise"
            )
        return Access(
            lambda: self._storage_pod_transport(
                renting.ensure_volume(self._api, volume).id, {"datacenters": datacenters}
            ),
            [("machine", f"{offers[0].label}, for as long as the copy takes"), ("price", price), ("storage", storage)],
        )

    def _offer_volume(self, is_written: bool) -> Volume:
        name, config = self.target.name, self._config
        if catalog.cloud(config) == "community" or config.get("volume") == "none":
            raise GpuhopError(f"a copy needs a network volume, which {name} rules out. Change its `cloud` or `volume`")
        if not is_written:
            raise GpuhopError(f"{name} has no volume to copy from. Set its `volume`, or use `gpuhop fetch` for a job")
        gpus = catalog.shelf(self._api, config, Settings(gpus=1), config.get("datacenters", []))
        return catalog.propose_volume(self._api, name, config, gpus)

    def _start_storage_pod(self, pod_record: PodRecord) -> PodConnection:
        name, datacenters = f"gpuhop-reader-{os.urandom(4).hex()}", pod_record.place["datacenters"]
        offers = catalog.shelf(self._api, self._config, Settings(gpus=0), datacenters).within(datacenters)
        renting.open_rental(name, self.target, None)
        try:
            budget = _storage_pod_budget(offers)
            pod = renting.rent(
                self._api,
                self.target,
                InstanceRequest(name, catalog.STORAGE_POD_IMAGE, pod_record.volume, budget, []),
                offers,
            )
        except GpuhopError as error:
            renting.close_rental(name)
            raise GpuhopError(f"no CPU pod could be had in {datacenters[0]}: {error}. Try again later") from None

        def leave() -> None:
            self._api.terminate(pod["id"])
            renting.close_rental(name)

        try:
            notices.say(f"reaching the volume through a CPU pod, at {formatting.money(pod['cost'])} an hour")
            connection, _ = renting.await_ssh(self._api, self.target, name, pod, lambda: True)
        except BaseException:
            leave()
            raise
        connection.leave = leave
        return connection

    def _end(self, pod_record: PodRecord) -> None:
        for pod_id in (
            [pod_record.native_id]
            if pod_record.native_id
            else [p["id"] for p in renting.named(self._api, pod_record.name)]
        ):
            self._api.terminate(pod_id)
        renting.close_rental(pod_record.name)

    def _end_loudly(self, pod: Json, why: str) -> None:
        self._api.terminate(pod["id"])
        billing = f", and was billing {formatting.money(pod['cost'])} an hour" if pod["cost"] else ""
        notices.say(f"WARNING: ended the leftover pod {pod['id']} ({pod['name']}), which {why}{billing}")

    def end_leftovers(self, names: Sequence[str]) -> None:
        rentals = [each for each in map(renting.rental, names) if each]
        mirrors = [Mirror(folder) for folder in {each.folder for each in rentals} if folder and os.path.isdir(folder)]
        # A pod with an open note is left to the refresh, which also writes down what became of it.
        is_open = {
            pod_record.name for mirror in mirrors for pod_record in mirror.pod_records() if not pod_record.is_closed
        }
        others = [r for r in rentals if r.name not in is_open and (r.folder or not submissions.may_be_alive(r.renter))]
        self._api.is_brief, self._is_following = True, False
        try:
            troubles = self._refresh(mirrors, may_reuse=False, may_rent=False)
            pods = self._api.list("pods", "pods") if others else []
            for rental in others:
                for pod in (pod for pod in pods if pod["name"] == rental.name):
                    self._end_loudly(pod, "has no job")
                renting.close_rental(rental.name, even_if_unclear=time.time() - rental.time > LATE_ARRIVAL_SECONDS)
        finally:
            self._api.is_brief = False
        if troubles:
            raise next(iter(troubles.values()))
