"""A pod for each shard, which is given its job over SSH, and ends itself."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...formats import files, paths, wording
from ...formats.errors import GpuhopError
from ...formats.files import Json
from ...formats.order import desk
from ...formats.request import Job, Settings, Submission
from ...host import store, submissions
from ...model import notices
from ...model.capabilities import Can
from ...model.status import Record
from ...model.target import Target
from ...transport import Unreachable, bundle
from ..base import Plan, Proof, sharing_advice
from ..pods import request
from ..pods.backend import LATE_ARRIVAL_SECONDS, PodBackend, Sighting
from ..pods.mirror import Mirror, Note
from ..pods.storage import Visit
from ..verdict import Verdict
from . import catalog, renting
from .api import Api, NoAnswer
from .catalog import Offer, Volume
from .renting import SoldOut, Wish

_ROOT = f"{renting.MOUNT}/gpuhop"
_STOPPED = ("EXITED", "ERROR", "TERMINATED")
_READER_BUDGET = 0.25


class Placement(NamedTuple):
    offers: list[Offer]
    datacenters: list[str]
    volume: Volume | None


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
        return _ROOT

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        settings = request.with_gpu_count(submission.settings)
        volume = catalog.find_volume(self._api, self.target.name, self._site) or self._proposed
        datacenters = [volume.datacenter] if volume else self._site.get("datacenters", [])
        shelf = catalog.shelf(self._api, self._site, settings, datacenters)
        if not volume and ("volume_size" in self._site or request.needs_storage(job, settings, _ROOT)):
            volume = self._proposed = catalog.propose_volume(self._api, self.target.name, self._site, shelf)
            datacenters = [volume.datacenter]
        offers = shelf.within(datacenters)
        if not offers and not settings.wait_for_stock:
            where = f" in {', '.join(datacenters)}" * bool(datacenters) + (
                f", where the volume {volume.name} is" if volume else ""
            )
            raise GpuhopError(
                f"{shelf.sample.label} is not in stock{where}{catalog.elsewhere(shelf)}. "
                "Choose another GPU or target, or add --wait-for-stock 2h"
            )
        best = offers[0] if offers else shelf.sample
        place = best.datacenter or " or ".join(datacenters) or "any datacenter"
        pods = len(submission.shards or range(job.shards))
        description = f"{pods} pods, each " * (pods > 1) + f"{best.label} in {place}, {catalog.cloud(self._site)} cloud"
        terms = [
            ("stock", best.stock + ", so it will be waited for" * (not offers)),
            *self._terms(volume, job, best, pods),
        ]
        return Plan(
            submission._replace(settings=settings._replace(gpu_type=shelf.gpu_id)),
            description,
            sharing_advice(settings.per_gpu or 1, settings.mps),
            container=shelf.image,
            rate=best.rate,
            terms=terms,
            placement=Placement(offers, datacenters, volume),
        )

    def _terms(self, volume: Volume | None, job: Job, offer: Offer, pods: int) -> list[tuple[str, str]]:
        if volume is None:
            storage = (
                "no volume. Only logs, $GPUHOP_OUT and --keep files leave the pod, and only to a client. "
                f"With none there, it waits {wording.duration(request.linger(self._site))} at its price, "
                "and then they are lost. To be offered a volume, set the target's `volume_size`"
            )
        else:
            new = "a new volume will be created: " * (volume.id is None)
            storage = f"{new}{volume.describe()} until you delete it. A CPU pod reads it when need be, for a cent or so"
        return [
            ("credit", f"RunPod wants {wording.money(offer.rate * pods)}, an hour of the largest stage"),
            ("storage", storage),
        ]

    def proofs(self) -> list[Proof]:
        def account() -> str:
            pods = [pod for pod in self._api.list("pods", "pods") if pod["cost"]]
            return (
                f"{wording.count(len(pods), 'pod')} billing, at {wording.money(sum(p['cost'] for p in pods))} an hour"
            )

        def volumes() -> str:
            used = catalog.find_volume(self._api, self.target.name, self._site)
            rows = [each.describe() + " (this target's)" * (each == used) for each in catalog.volumes(self._api)]
            return "\n".join(rows + ["this target has none, so results need a client to collect them"] * (not used))

        def stock() -> str:
            volume = catalog.find_volume(self._api, self.target.name, self._site)
            places = [volume.datacenter] if volume else self._site.get("datacenters", [])
            offers = catalog.shelf(self._api, self._site, Settings(gpus=1), places).within(places)
            if not offers:
                raise GpuhopError("no GPU is in stock")
            return f"the cheapest is {offers[0].label}, at {wording.money(offers[0].rate)} an hour"

        return [
            Proof("account", account, None, is_vital=True),
            Proof("volumes", volumes, "Check `volume`", is_vital=True),
            Proof("stock", stock, "Check `datacenters` and `volume`, or try later"),
        ]

    def _launch(self, mirror: Mirror, plan: Plan, note: Note, secrets: Mapping[str, str]) -> None:
        placement: Placement = plan.placement
        volume = placement.volume and self._ensure(placement.volume)
        note.is_durable = volume is not None
        note.place = {
            "account": self._api.account,
            "volume": volume and volume.id,
            "datacenters": placement.datacenters,
        }
        order = self._order(mirror, note)
        marks = [f"{order.folder}/{paths.order(note.submission, note.shard)}"] if volume else []
        wish = Wish(note.name, plan.container or "", note.place["volume"], note.budget, marks)
        note.awaits_capsule = True
        mirror.save(note)
        renting.open_rental(note.name, self.target, mirror.folder)
        try:
            pod = self._rent_patiently(mirror, note, plan, wish)
        except GpuhopError:
            renting.close_rental(note.name)
            raise
        if pod is None:
            self._close(mirror, note)
            return
        self._note_pod(note, pod)
        note.reason = f"its pod is starting in {pod['dataCenterId'] or 'a datacenter'}"
        mirror.save(note)
        try:
            notices.say(
                f"rented pod {pod['id']} in {pod['dataCenterId']} at {wording.money(note.rate)} an hour; waiting for it"
            )
            visit = self._await_ssh(note.name, pod, note.place["deadline"], lambda: mirror.is_cancelled(note))
            visit.send(f"{desk(note.name)}/runner.pyz", bundle.shrink(f"{mirror.folder}/{paths.RUNNER}"))
            visit.send_capsule(mirror, order.capsule or "", note.is_durable)
            order = order._replace(deadline=note.place["deadline"] + self._api.skew)
            note.has_started, note.state, note.reason = True, "running", None
            mirror.save(note)
            with contextlib.suppress(Unreachable):  # The next look tells whether it arrived.
                visit.send(f"{desk(note.name)}/order", files.pack({**order._asdict(), "secrets": dict(secrets)}))
            note.awaits_capsule = False
            self._visits[note.name] = visit
        except GpuhopError as error:
            is_spent = time.time() > note.place["deadline"]
            why = "the cost limit was reached before the pod came up" if is_spent else str(error)
            self._drop(mirror, note, Verdict("timeout" if is_spent else "failed", f"{why}. The pod has been ended"))
        except KeyboardInterrupt:
            submissions.mark_cancelled(mirror.folder, note.submission)
            self._drop(mirror, note)
            raise

    def _ensure(self, volume: Volume) -> Volume:
        def find() -> list[Json]:
            return [each._asdict() for each in catalog.volumes(self._api) if each.name == volume.name]

        if volume.id:
            return volume
        if found := find():
            return Volume(**found[0])
        try:
            made = self._api.create(
                "network-volumes", {"name": volume.name, "size": volume.size, "dataCenter": volume.datacenter}
            )
        except NoAnswer as error:
            made = renting.look_for(self._api, find) or {}
            if not made:
                raise GpuhopError(f"the volume could not be created, and nothing was rented. {error}") from None
        notices.say(f"created the volume {volume.describe()}. gpuhop never deletes it")
        return volume._replace(id=made["id"])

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
                    f"it is sold out, so this command waits for up to {wording.duration(settings.wait_for_stock or 0)}"
                )
            time.sleep(max(min(pause := min(pause * 1.5, 60.0), until - time.monotonic()), 0))
            offers = []
            with contextlib.suppress(NoAnswer):
                datacenters = plan.placement.datacenters
                offers = catalog.shelf(self._api, self._site, settings, datacenters).within(datacenters)
            renting.open_rental(note.name, self.target, mirror.folder)
        renting.close_rental(note.name, even_if_unclear=True)
        return None

    def _note_pod(self, note: Note, pod: Json) -> None:
        note.native_id, note.rate, note.began = pod["id"], pod["cost"] or note.rate, note.asked
        note.place["deadline"] = note.asked + renting.paid_seconds(note.budget, note.rate, pod["disk"] or 0)

    def _await_ssh(self, name: str, pod: Json, deadline: float, is_cancelled: Callable[[], bool]) -> Visit:
        pod_id, limit = pod["id"], renting.boot_time(self.target)
        until, pause, why = min(time.time() + limit, deadline), 0.2, "it did not come up"
        current: Json | None = pod
        while current and current["status"] not in _STOPPED and time.time() < until and not is_cancelled():
            if door := renting.door(self.target, name, current):
                visit = Visit(door, name, _ROOT)
                try:
                    visit.phase()
                    return visit
                except Unreachable as error:
                    why = str(error)
            else:
                why = f"it is {current['status'].lower()}, and has no public address"
            time.sleep(pause := min(pause * 1.3, 5.0))
            with contextlib.suppress(NoAnswer):
                current = self._api.pod(pod_id)
        if current is None:
            raise GpuhopError("the pod ended itself before it could be reached. Does its image have Python 3 and sshd?")
        said = self._api.last_words(pod_id)
        raise GpuhopError(
            f"the pod could not be reached within {wording.duration(limit)}: {why}"
            + f". Its log ends: {said}" * bool(said)
        )

    def _look(self, notes: Sequence[Note]) -> dict[str, Sighting]:
        listed, found = self._api.list("pods", "pods"), {}
        for note in notes:
            pods = [pod for pod in reversed(listed) if pod["name"] == note.name]
            pod = next((pod for pod in pods if note.native_id in (None, pod["id"])), None)
            if pod is None and note.native_id:
                if note.place["account"] != self._api.account and time.time() < note.place["deadline"]:
                    raise Unreachable("it was rented with another RUNPOD_API_KEY, and this one does not show it")
                pod = self._api.pod(note.native_id)  # The list may lag.
            for double in (each for each in pods if each is not pod):
                self._end_loudly(double, "is a double")
            if pod or note.native_id:
                is_over = pod is None or pod["status"] in _STOPPED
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
        why = self._attend(mirror, note, pod) if note.has_started else "was never given its job"
        if isinstance(why, Unreachable):
            if note.name not in self._followed and time.time() < note.place["deadline"]:
                return seen._replace(state="unknown", reason=f"its pod runs, but {why}")
            if time.time() < note.place["deadline"]:  # It has probably just ended itself.
                self._followed.discard(note.name)
                self._pacer.hurry()
                return seen
            why = "is past its cost limit"
        if why is None:
            return seen
        if why:
            self._end_loudly(pod, why)
        else:
            self._api.terminate(pod["id"])
        note.ended = time.time()
        note.last_words = note.last_words or (f"its pod {why}" if why else None)
        return seen._replace(state="ended")

    def _attend(self, mirror: Mirror, note: Note, pod: Json) -> str | Unreachable | None:
        """None while the job runs. Otherwise why the pod is a leftover, which is empty if it is not one."""
        note.place["ssh"] = {"id": pod["id"], "ssh": pod["ssh"]}
        try:
            visit = self._visit(note)
            phase = visit.phase()
            visit.catch_up(mirror, note, afresh=note.name not in self._followed)
            self._followed.add(note.name)
            closing = mirror.closing(note)
            if closing:
                self._collect(mirror, note, visit)
            elif phase == "ending":
                said = visit.transport.call(store.read, f"{desk(note.name)}/log", -500) or b""
                note.last_words = (
                    "".join(said.decode(errors="replace").splitlines()[-1:]) or "its container was restarted"
                )
        except Unreachable as error:
            return error
        if phase == "waiting" and (note.awaits_capsule or time.time() - note.asked > renting.boot_time(self.target)):
            return "was never given its job"
        note.awaits_capsule = False
        if phase == "ending" and closing and time.time() - closing["time"] - self._api.skew > 1:
            return "could not end itself"
        return "" if closing or phase == "ending" else None

    def _tidy(self, note: Note, seen: Sighting) -> None:
        note.ended = note.ended or min(time.time(), note.place.get("deadline", time.time()))
        note.place["ended_unseen"] = note.place.get(
            "ended_unseen", seen.detail is None or seen.detail["status"] in _STOPPED
        )
        renting.close_rental(note.name)

    def _close(self, mirror: Mirror, note: Note, failure: Verdict | None = None) -> None:
        if note.place.get("ended_unseen") and note.ended and (closing := mirror.closing(note)):
            note.ended = min(note.ended, closing["time"] - self._api.skew + 5)
        super()._close(mirror, note, failure)

    def _enter(self, note: Note) -> Visit:
        door = renting.door(self.target, note.name, note.place.get("ssh") or self._api.pod(note.native_id or "") or {})
        if door is None:
            raise Unreachable("it has no public address")
        return Visit(door, note.name, _ROOT)

    def _start_helper(self, note: Note) -> Visit:
        name, datacenters = f"gpuhop-reader-{os.urandom(4).hex()}", note.place["datacenters"]
        offers = catalog.shelf(self._api, self._site, Settings(gpus=0), datacenters).within(datacenters)
        renting.open_rental(name, self.target, None)
        try:
            budget = max(_READER_BUDGET, 4 * offers[0].rate) if offers else 0.0
            pod = renting.rent(
                self._api, self.target, Wish(name, catalog.READER_IMAGE, note.place["volume"], budget, []), offers
            )
        except GpuhopError as error:
            renting.close_rental(name)
            raise GpuhopError(f"no CPU pod could be had in {datacenters[0]}: {error}. Try again later") from None

        def leave() -> None:
            self._api.terminate(pod["id"])
            renting.close_rental(name)

        try:
            notices.say(f"reading the volume through a CPU pod, at {wording.money(pod['cost'])} an hour")
            visit = self._await_ssh(name, pod, float("inf"), lambda: False)
        except BaseException:
            leave()
            raise
        visit.leave = leave
        return visit

    def _end(self, note: Note) -> None:
        ids = (
            [note.native_id]
            if note.native_id
            else [p["id"] for p in self._api.list("pods", "pods") if p["name"] == note.name]
        )
        for pod_id in ids:
            self._api.terminate(pod_id)
        renting.close_rental(note.name)

    def _end_loudly(self, pod: Json, why: str) -> None:
        self._api.terminate(pod["id"])
        billing = f", and was billing {wording.money(pod['cost'])} an hour" if pod["cost"] else ""
        notices.say(f"WARNING: ended the leftover pod {pod['id']} ({pod['name']}), which {why}{billing}")

    def end_leftovers(self, names: Sequence[str]) -> None:
        rentals = [each for each in map(renting.rental, names) if each]
        mirrors = [Mirror(folder) for folder in {each.folder for each in rentals} if folder and os.path.isdir(folder)]
        is_open = {note.name for mirror in mirrors for note in mirror.notes() if note.state != "ended"}
        others = [r for r in rentals if r.name not in is_open and (r.folder or not submissions.may_be_alive(r.renter))]
        self._api.is_brief, self._is_following = True, False
        try:
            self._refresh(mirrors, may_reuse=False, may_rent=False)
            pods = self._api.list("pods", "pods") if others else []
            for rental in others:
                for pod in (pod for pod in pods if pod["name"] == rental.name):
                    self._end_loudly(pod, "has no job")
                renting.close_rental(rental.name, even_if_unclear=time.time() - rental.time > LATE_ARRIVAL_SECONDS)
        finally:
            self._api.is_brief = False
