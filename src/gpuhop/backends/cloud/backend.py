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
from ...remote.jobdir.pod_spec import Order, desk
from ...remote.jobdir.spec import Job, Settings, Submission
from ...remote.pod import watchdog
from ...remote.system import files, formatting
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import Unreachable, bundle
from ..base import Access, Plan, Proof
from ..pods import request
from ..pods.backend import LATE_ARRIVAL_SECONDS, PodBackend, Sighting
from ..pods.connection import Visit
from ..pods.mirror import Mirror, Note
from ..state import Verdict
from . import rentals as renting
from .rentals import SoldOut, Wish
from .runpod import catalog, provider
from .runpod.api import Api, NoAnswer
from .runpod.catalog import Offer, Volume

_READER_BUDGET = 0.25
_LOG_LINES = 50


def _reader_budget(offers: list[Offer]) -> float:
    return max(_READER_BUDGET, 4 * offers[0].rate) if offers else 0.0


class RunpodBackend(PodBackend):
    capabilities = frozenset({Can.SHARDS, Can.RESOURCES, Can.PAID, Can.STOCK})
    tested_on = "a stand-in"
    service = "RunPod"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._api = Api(self._site)
        self._proposed: Volume | None = None
        self._followed: set[str] = set()

    def storage_root(self) -> str:
        return renting.ROOT

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        made = provider.plan(self._api, self.target, job, submission, self._proposed)
        self._proposed = made.placement.volume
        return made

    def proofs(self) -> list[Proof]:
        return provider.proofs(self._api, self.target)

    def _launch(self, mirror: Mirror, plan: Plan, note: Note, secrets: Mapping[str, str]) -> None:
        placement: provider.Placement = plan.placement
        note.volume = renting.ensure_volume(self._api, placement.volume).id if placement.volume else None
        note.place = {"account": self._api.account, "datacenters": placement.datacenters}
        order = self._order(mirror, note)
        marks = [f"{order.folder}/{paths.order(note.submission, note.shard)}"] if note.volume else []
        note.awaits_capsule = True
        mirror.save(note)
        renting.open_rental(note.name, self.target, mirror.folder)
        try:
            wish = Wish(note.name, plan.container or "", note.volume, note.budget, marks)
            if pod := self._rent_patiently(mirror, note, plan, wish):
                self._note_pod(note, pod)
                self._hand_over(mirror, note, pod, order, secrets)
            else:
                self._close(mirror, note)
        except GpuhopError as error:
            if note.native_id is None:
                renting.close_rental(note.name)
                raise
            is_spent = time.time() > note.deadline
            why = "the cost limit was reached before the pod came up" if is_spent else str(error)
            self._drop(mirror, note, Verdict("timeout" if is_spent else "failed", f"{why}. The pod has been ended"))
        except KeyboardInterrupt:
            self._drop(mirror, note, Verdict("cancelled", "the command that was starting its pod was interrupted"))
            notices.say(f"the pod that job {mirror.id} was waiting for is given up. `gpuhop resume` asks again")
            raise

    def _hand_over(self, mirror: Mirror, note: Note, pod: Json, order: Order, secrets: Mapping[str, str]) -> None:
        def may_wait() -> bool:
            self._tend_others(mirror, note)
            return time.time() < note.deadline and not mirror.is_cancelled(note)

        where = pod["dataCenterId"] or "a datacenter"
        note.reason = f"its pod is starting in {where}"
        mirror.save(note)
        notices.say(f"rented pod {pod['id']} in {where} at {formatting.money(note.rate)} an hour; waiting for it")
        visit, note.place["ssh"] = renting.await_ssh(self._api, self.target, note.name, pod, may_wait)
        visit.send(f"{desk(note.name)}/runner.pyz", bundle.shrink(f"{mirror.folder}/{paths.RUNNER}"))
        visit.send_capsule(mirror, order.capsule or "", mirror.must_bring_outputs(note))
        order = order._replace(deadline=note.deadline + self._api.skew)
        note.has_started, note.state, note.reason = True, "running", None
        mirror.save(note)
        with contextlib.suppress(Unreachable):  # The next look tells whether it arrived.
            visit.send(f"{desk(note.name)}/order", files.pack({**order._asdict(), "secrets": dict(secrets)}))
        note.awaits_capsule = False
        self._visits[note.name] = visit

    def _rent_patiently(self, mirror: Mirror, note: Note, plan: Plan, wish: Wish) -> Json | None:
        """None if the job was cancelled meanwhile."""
        settings, offers = plan.submission.settings, plan.placement.offers
        until, pause = time.monotonic() + (settings.wait_for_stock or 0), 1.0
        while not mirror.is_cancelled(note):
            note.asked = time.time()
            mirror.save(note)
            try:
                return renting.rent(self._api, self.target, wish, offers)
            except SoldOut as error:
                if time.monotonic() >= until:
                    advice = "" if settings.wait_for_stock else ". To keep trying, add --wait-for-stock 2h"
                    raise GpuhopError(f"{plan.description} could not be had: {error}{advice}") from None
            if note.reason == "starting":
                note.reason = "waiting for stock"
                notices.say(
                    f"it is sold out, so this command waits for up to {formatting.duration(settings.wait_for_stock or 0)}"
                )
            time.sleep(max(min(pause := min(pause * 1.5, 30.0), until - time.monotonic()), 0))
            self._tend_others(mirror, note)
            offers = []
            with contextlib.suppress(NoAnswer):
                datacenters = plan.placement.datacenters
                offers = catalog.shelf(self._api, self._site, settings, datacenters).within(datacenters)
            renting.open_rental(note.name, self.target, mirror.folder)
        renting.close_rental(note.name, even_if_unclear=True)
        return None

    def _note_pod(self, note: Note, pod: Json) -> None:
        note.native_id, note.rate, note.began = pod["id"], pod["cost"] or note.rate, note.asked
        note.deadline = note.asked + renting.paid_seconds(note.budget, note.rate, pod["disk"] or 0)

    def _look(self, notes: Sequence[Note]) -> dict[str, Sighting]:
        listed, found = self._api.list("pods", "pods"), {}
        for note in notes:
            pods = [pod for pod in reversed(listed) if pod["name"] == note.name]
            pod = next((pod for pod in pods if note.native_id in (None, pod["id"])), None)
            if pod is None and note.native_id:
                if note.place["account"] != self._api.account and time.time() < note.deadline:
                    raise Unreachable("it was rented with another RUNPOD_API_KEY, and this one does not show it")
                pod = self._api.pod(note.native_id)  # The list may lag.
            for double in (each for each in pods if each is not pod):
                self._end_loudly(double, "is a double")
            if pod or note.native_id:
                is_over = pod is None or pod["status"] in renting.STOPPED
                native_id = pod["id"] if pod else note.native_id
                found[note.name] = Sighting(native_id, "ended" if is_over else "running", None, None, False, pod)
        return found

    def _listen(self, mirror: Mirror, note: Note, seen: Sighting) -> Sighting:
        pod: Json | None = seen.detail
        if pod and note.began is None:
            self._note_pod(note, pod)
        if pod is None or pod["status"] == "TERMINATED":
            return seen
        if seen.state == "ended":
            self._end_loudly(pod, "had stopped")
            return seen
        try:
            phase = self._attend(mirror, note) if note.has_started else "waiting"
        except Unreachable as error:
            if self._has_nothing_left(note, error):
                self._end_loudly(pod, "had not ended itself")
                return seen._replace(state="ended", ended=time.time())
            if time.time() < note.deadline:
                return self._unreached(note, seen, error)
            phase = "overdue"
        closing = mirror.closing(note)
        is_unserved = note.awaits_capsule or time.time() - note.asked > renting.boot_time(self.target)
        if phase == "overdue" or (phase == "waiting" and is_unserved):
            why = "is past its cost limit" if phase == "overdue" else "was never given its job"
            note.last_words = f"its pod {why}"
            self._end_loudly(pod, why)
        elif phase == "ending" and closing and time.time() + self._api.skew - closing["time"] > 1:
            self._end_loudly(pod, "had not ended itself")
        elif phase == "ending" or closing:
            self._api.terminate(pod["id"])
        else:
            note.awaits_capsule = False
            return seen
        return seen._replace(state="ended", ended=time.time())

    def _attend(self, mirror: Mirror, note: Note) -> str:
        """Returns what the pod is doing: waiting, running or ending."""
        visit = self._visit(note)
        phase = visit.phase()
        visit.catch_up(mirror, note, afresh=note.name not in self._followed)
        self._followed.add(note.name)
        if mirror.closing(note):
            self._collect(mirror, note, visit)
        elif phase == "ending":
            said = visit.transport.call(file_access.read, f"{desk(note.name)}/log", -500) or b""
            note.last_words = "".join(said.decode(errors="replace").splitlines()[-1:]) or "its container was restarted"
        return phase

    def _has_nothing_left(self, note: Note, error: Unreachable) -> bool:
        """Tell whether a pod that cannot be reached is done, and holds no result that would go with it.

        A new host key is that of a restarted container, whose disk has been wiped.
        """
        is_empty = note.is_durable or "Host key verification failed" in str(error)
        if not is_empty or note.name in self._followed:
            return False
        return any(watchdog.CANNOT_END in line for line in self._api.log_tail(note.native_id or "", _LOG_LINES))

    def _unreached(self, note: Note, seen: Sighting, error: Unreachable) -> Sighting:
        if note.name not in self._followed:
            return seen._replace(state="unknown", reason=f"its pod runs, but {error}")
        self._followed.discard(note.name)  # It has probably just ended itself.
        self._pacer.hurry()
        return seen

    def _tidy(self, note: Note, seen: Sighting) -> None:
        renting.close_rental(note.name)

    def _enter(self, note: Note) -> Visit:
        """The list of pods has no addresses, so the last one that worked is kept, and asked for again if it fails."""
        known = note.place.get("ssh") or {}
        failure = Unreachable("it has no public address")
        try:
            if visit := self._visit_at(note, known):
                return visit
        except Unreachable as error:
            failure = error
        current = renting.address(self._api.pod(note.native_id or "") or {})
        if current != known and (visit := self._visit_at(note, current)):
            note.place["ssh"] = current
            return visit
        raise failure

    def _visit_at(self, note: Note, address: Json) -> Visit | None:
        door = renting.door(self.target, note.name, address)
        if door is None:
            return None
        visit = Visit(door, note.name, renting.ROOT)
        visit.phase()
        return visit

    def _volumes(self) -> list[request.Mount]:
        return [request.Mount(catalog.volume_name(self.target.name, self._site), renting.MOUNT)]

    def _access(self, is_written: bool) -> Access:
        volume = catalog.find_volume(self._api, self.target.name, self._site) or self._offer_volume(is_written)
        datacenters = [volume.datacenter]
        offers = catalog.shelf(self._api, self._site, Settings(gpus=0), datacenters).within(datacenters)
        if not offers:
            raise GpuhopError(f"no CPU pod is in stock in {volume.datacenter}, to reach the volume. Try again later")
        price = f"{formatting.money(offers[0].rate)} an hour, up to {formatting.money(_reader_budget(offers))}"
        storage = volume.describe()
        if volume.id is None:
            storage = (
                f"a new volume will be created: {storage} until you delete it. This target's jobs will then run "
                "only there. Its `datacenters` and `volume_size` choose otherwise"
            )
        return Access(
            lambda: self._helping(renting.ensure_volume(self._api, volume).id, {"datacenters": datacenters}),
            [("machine", f"{offers[0].label}, for as long as the copy takes"), ("price", price), ("storage", storage)],
        )

    def _offer_volume(self, is_written: bool) -> Volume:
        name, site = self.target.name, self._site
        if catalog.cloud(site) == "community" or site.get("volume") == "none":
            raise GpuhopError(f"a copy needs a network volume, which {name} rules out. Change its `cloud` or `volume`")
        if not is_written:
            raise GpuhopError(f"{name} has no volume to copy from. Set its `volume`, or use `gpuhop fetch` for a job")
        gpus = catalog.shelf(self._api, site, Settings(gpus=1), site.get("datacenters", []))
        return catalog.propose_volume(self._api, name, site, gpus)

    def _start_helper(self, note: Note) -> Visit:
        name, datacenters = f"gpuhop-reader-{os.urandom(4).hex()}", note.place["datacenters"]
        offers = catalog.shelf(self._api, self._site, Settings(gpus=0), datacenters).within(datacenters)
        renting.open_rental(name, self.target, None)
        try:
            budget = _reader_budget(offers)
            pod = renting.rent(
                self._api, self.target, Wish(name, catalog.READER_IMAGE, note.volume, budget, []), offers
            )
        except GpuhopError as error:
            renting.close_rental(name)
            raise GpuhopError(f"no CPU pod could be had in {datacenters[0]}: {error}. Try again later") from None

        def leave() -> None:
            self._api.terminate(pod["id"])
            renting.close_rental(name)

        try:
            notices.say(f"reaching the volume through a CPU pod, at {formatting.money(pod['cost'])} an hour")
            visit, _ = renting.await_ssh(self._api, self.target, name, pod, lambda: True)
        except BaseException:
            leave()
            raise
        visit.leave = leave
        return visit

    def _end(self, note: Note) -> None:
        for pod_id in [note.native_id] if note.native_id else [p["id"] for p in renting.named(self._api, note.name)]:
            self._api.terminate(pod_id)
        renting.close_rental(note.name)

    def _end_loudly(self, pod: Json, why: str) -> None:
        self._api.terminate(pod["id"])
        billing = f", and was billing {formatting.money(pod['cost'])} an hour" if pod["cost"] else ""
        notices.say(f"WARNING: ended the leftover pod {pod['id']} ({pod['name']}), which {why}{billing}")

    def end_leftovers(self, names: Sequence[str]) -> None:
        rentals = [each for each in map(renting.rental, names) if each]
        mirrors = [Mirror(folder) for folder in {each.folder for each in rentals} if folder and os.path.isdir(folder)]
        # A pod with an open note is left to the refresh, which also writes down what became of it.
        is_open = {note.name for mirror in mirrors for note in mirror.notes() if not note.is_closed}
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
