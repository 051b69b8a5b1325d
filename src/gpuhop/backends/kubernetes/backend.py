"""A Job for each shard. Its files travel in a Secret, and its results come back in the pod's log."""

import contextlib
import io
import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ...model import notices
from ...model.capabilities import Can
from ...model.status import Record
from ...model.target import Target
from ...remote.gpus import gpu_names
from ...remote.jobdir import paths, shard_state
from ...remote.jobdir.pod_spec import Order, desk
from ...remote.jobdir.spec import Job, Settings, Submission
from ...remote.pod import archive
from ...remote.system import files, formatting
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import LoginFailed, Unreachable, bundle
from ..base import Plan, Proof, sharing_advice
from ..pods import request
from ..pods.backend import Sighting
from ..pods.connection import Visit
from ..pods.log_reader import FedBackend
from ..pods.mirror import Mirror, Note
from ..pods.tail import Tail
from . import manifest, states
from .kubectl import Kubectl

_SECRET_BYTES = 1 << 20
_HELPER_PATIENCE_SECONDS = 600.0
_SECONDS_BEFORE_EVENTS = 5.0
_RIGHTS = ("create jobs", "delete jobs", "list pods", "create secrets", "patch secrets", "delete secrets")


class KubernetesBackend(FedBackend):
    capabilities = frozenset(
        {Can.SHARDS, Can.RESOURCES, Can.REQUEUE, Can.NODES, Can.MOUNTS, Can.FRACTIONS, Can.NODE_POOLS, Can.PATCH}
    )
    tested_on = "the real thing"
    shares_storage = True
    service = "Kubernetes"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        is_runai = target.kind == "runai"
        self._site = dict(manifest.from_runai(target.settings)) if is_runai else target.settings
        self._kubectl = Kubectl(self._site, "Run `runai login`" if is_runai else "Log in to the cluster again")

    def storage_root(self) -> str:
        return manifest.root(self._site)

    def pinned(self) -> Target:
        settings = dict(self.target.settings)
        if os.environ.get("KUBECONFIG"):
            settings.setdefault(
                "kubeconfig", os.pathsep.join(map(os.path.abspath, os.environ["KUBECONFIG"].split(os.pathsep)))
            )
        with contextlib.suppress(GpuhopError, LookupError, TypeError):  # Inside a pod there is no context.
            context = self._kubectl.json("config", "view", "--minify")["contexts"][0]
            settings["context"] = context["name"]
            settings["namespace"] = self._site.get("namespace") or context["context"].get("namespace", "default")
        return self.target._replace(settings=settings)

    def plan(self, record: Record, job: Job, submission: Submission) -> Plan:
        settings = request.with_gpu_count(submission.settings)
        nodes, is_durable = settings.nodes or 1, manifest.volume(self._site) is not None
        if nodes > 1 and job.kind == "sweep":
            raise GpuhopError(f"here a sweep spreads over pods with --jobs {nodes}, not with --nodes")
        if request.needs_storage(job, settings, self.storage_root()) and not is_durable:
            raise GpuhopError(
                f"--prepare and a relative --data need storage that lasts, and {self.target.name} has none. "
                "Set its `volume` to a claim, or --mount the data and give its absolute path"
            )
        mounts = [*manifest.site_mounts(self._site), *request.mounts(settings.mounts)]
        request.check_prepared_lasts(job, settings, [m.path for m in mounts if not m.is_read_only])
        product = self._product(settings.gpu_type) if settings.gpu_type else None
        jobs = {}
        for shard in submission.shards or range(job.shards):
            name = paths.unique_name(job.id, submission.number, shard)
            made = manifest.job(name, settings, self._site, product, requeues=settings.requeue and nodes == 1)
            jobs[shard] = self._patched(made, settings.patch)
        advice = sharing_advice(settings.per_gpu or 1, settings.mps)
        if not is_durable and not settings.stage:
            advice.append(self._warn_of_no_storage(settings))
        if settings.requeue and nodes > 1:
            advice.append("a job of several nodes is requeued only while a client follows it, or at the next `wait`")
        scripts = [(shard, json.dumps(made, indent=2)) for shard, made in jobs.items()]
        description = request.describe(settings, len(jobs) * nodes)
        image = request.image(settings, self._site)
        return Plan(submission._replace(settings=settings), description, advice, scripts, image, placement=jobs)

    def proofs(self) -> list[Proof]:
        def cluster() -> str:
            version = self._kubectl.json("version")["serverVersion"]["gitVersion"]
            where = self.pinned().settings
            return f"Kubernetes {version}, context {where.get('context', '-')}, namespace {where.get('namespace', '-')}"

        def rights() -> str:
            asked = [
                *map(str.split, _RIGHTS),
                ["get", "pods", "--subresource=log"],
                ["create", "pods", "--subresource=exec"],
            ]
            if denied := [" ".join(words) for words in asked if not self._may(words)]:
                raise GpuhopError(f"you may not: {', '.join(denied)}")
            return "you may make Jobs and Secrets, and read and enter pods"

        def claims() -> str:
            for mount in manifest.site_mounts(self._site):
                if not mount.source.startswith("/"):
                    self._kubectl.run("get", "persistentvolumeclaim", mount.source)
            is_durable = manifest.volume(self._site) is not None
            return (
                f"job folders last, in {self.storage_root()}"
                if is_durable
                else "none, so only kept files outlast a pod"
            )

        def accepted() -> str:
            made = self._patched(manifest.job("gpuhop-check", Settings(gpus=1), self._site, None, False), [])
            self._kubectl.run("create", "--dry-run=server", "--filename=-", document=made)
            return "a Job with one GPU would be accepted"

        return [
            Proof("cluster", cluster, "Check `context` and `kubeconfig`", is_vital=True),
            Proof("rights", rights, "Check `namespace`, or ask the cluster's administrator"),
            Proof("storage", claims, "Check `volume`, `mounts` and `root`"),
            Proof("request", accepted, "Check `namespace`, `scheduler`, `queue` and `patch`"),
        ]

    def _may(self, words: list[str]) -> bool:
        with contextlib.suppress(GpuhopError):
            return self._kubectl.run("auth", "can-i", *words).startswith("yes")
        return False

    def _warn_of_no_storage(self, settings: Settings) -> str:
        wait = formatting.duration(request.linger(self._site))
        return (
            f"{self.target.name} has no `volume`, so only logs, $GPUHOP_OUT and --keep files leave the pod. If "
            f"they are over 3 MB, it waits {wait} for a client, and then they are lost; so are those of a pod "
            "that is evicted while no client follows"
        ) + ". A requeued job starts afresh" * settings.requeue

    def _product(self, wanted: str) -> str:
        try:
            nodes = self._kubectl.json("get", "nodes")["items"]
        except Unreachable:
            raise
        except GpuhopError:  # Few users may list nodes.
            return wanted
        known = {node["metadata"].get("labels", {}).get(manifest.PRODUCT_LABEL) for node in nodes} - {None}
        fits = [wanted] if wanted in known else gpu_names.fitting(wanted, known)
        if len(fits) == 1:
            return fits[0]
        if fits:
            raise GpuhopError(f"the GPU type '{wanted}' is ambiguous: it fits {', '.join(fits)}. Give more of the name")
        have = (
            f"The nodes have: {', '.join(sorted(known))}"
            if known
            else f"No node has the label {manifest.PRODUCT_LABEL}"
        )
        raise GpuhopError(f"no GPU is of type '{wanted}'. {have}. Or choose nodes with the target's `node_selector`")

    def _patched(self, job: Json, patches: Sequence[str]) -> Json:
        for patch in [*self._site.get("patch", []), *patches]:
            job = self._kubectl.json("patch", "--local", "--filename=-", f"--patch={patch}", document=job)
        return job

    def _launch(self, mirror: Mirror, plan: Plan, note: Note, secrets: Mapping[str, str]) -> None:
        settings = plan.submission.settings
        nodes = settings.nodes or 1
        note.volume = manifest.volume(self._site)
        note.may_requeue = settings.requeue and nodes > 1 and plan.submission.requeues < settings.max_requeues
        note.place = {"image": plan.container, "nodes": nodes}
        order = self._order(mirror, note)._replace(feeds=True, is_requeued=settings.requeue and nodes == 1)
        if nodes > 1:
            peers = [f"{note.name}-{node}.{note.name}" for node in range(nodes)]
            order = order._replace(peers=peers, attempt=shard_state.next_attempt(mirror.folder))
        contents = {"runner.pyz": bundle.shrink(f"{mirror.folder}/{paths.RUNNER}")}
        room = _SECRET_BYTES - len(contents["runner.pyz"]) - len(files.dumps([order, dict(secrets)])) - 2048
        order = self._route_capsule(mirror, note, order, contents, room)
        contents["order"] = files.pack({**order._asdict(), "secrets": dict(secrets)})
        extras = [manifest.secret(note.name, contents), *[manifest.service(note.name)] * (nodes > 1)]
        mirror.save(note)
        self._create(note, plan.placement[note.shard], extras)
        mirror.save(note)
        if note.awaits_capsule:
            self._bring_capsule(mirror, note)

    def _route_capsule(self, mirror: Mirror, note: Note, order: Order, contents: dict[str, bytes], room: int) -> Order:
        """In the Secret, through the storage, or by a client that waits for the pod."""
        small = _Bounded(room)
        with contextlib.suppress(OverflowError):
            archive.pack(mirror.folder, small, mirror.must_bring_outputs(note))
            contents["capsule"] = small.getvalue()
            return order._replace(capsule=f"{manifest.SECRET_PATH}/capsule")
        if not note.is_durable:
            note.awaits_capsule = True
            return order
        path = f"{order.folder}/{paths.SUBMISSIONS}/{note.submission}.capsule"
        if all(other.submission != note.submission for other in mirror.notes()):
            helper = self._storage(note)
            assert isinstance(helper, Visit)
            helper.send_capsule(mirror, path, mirror.must_bring_outputs(note))
            self._helpers.popitem()[1].close()  # It may hold a claim that only one node can mount.
        return order._replace(capsule=path)

    def _create(self, note: Note, job: Json, extras: list[Json]) -> None:
        """The Secret goes first, since a pod that lacks it would wait with its GPUs."""
        everything = {"apiVersion": "v1", "kind": "List", "items": extras}
        try:
            self._kubectl.run("create", "--filename=-", document=everything)
        except GpuhopError as error:
            self._remove(note, "secret", "service", quietly=True)
            raise GpuhopError(f"nothing was submitted: {error}") from None
        try:
            made = self._kubectl.json("create", "--filename=-", document=job)
        except GpuhopError as error:
            if not isinstance(error, Unreachable) or isinstance(error, LoginFailed):
                self._remove(note, "secret", "service", quietly=True)
                raise GpuhopError(f"the cluster refused the job: {error}") from None
            time.sleep(2)
            made = self._kubectl.json("get", "job", note.name, "--ignore-not-found")
            if not made:
                raise
        note.native_id = note.name
        patch = json.dumps(manifest.owned_by(note.name, made["metadata"]["uid"]))
        with contextlib.suppress(GpuhopError):  # The client removes them too.
            self._kubectl.run("patch", *(f"{each['kind']}/{note.name}" for each in extras), f"--patch={patch}")

    def _bring_capsule(self, mirror: Mirror, note: Note) -> None:
        notices.say(f"job {mirror.id} is too large for a Secret and there is no `volume`, so this waits for its pod")
        told, pause = None, 0.5
        while note.awaits_capsule and not note.is_closed and not mirror.is_cancelled(note):
            time.sleep(pause := min(pause * 1.3, 15.0))
            self._tend_others(mirror, note)
            for error in self._refresh_locked([(mirror, note)], may_reuse=False, may_rent=True).values():
                raise Unreachable(str(error))
            if note.state == "queued" and note.reason not in (told, states.STARTING, states.NO_POD):
                notices.say(f"job {mirror.id} is queued: {(told := note.reason)}")

    def _look(self, notes: Sequence[Note]) -> dict[str, Sighting]:
        selector = f"--selector={manifest.NAME_LABEL} in ({','.join(note.name for note in notes)})"
        items = self._kubectl.json("get", "jobs,pods", selector)["items"]
        found = {}
        for job in (item for item in items if item["kind"] == "Job"):
            name = job["metadata"]["name"]
            pods = [i for i in items if i["kind"] == "Pod" and i["metadata"]["labels"][manifest.NAME_LABEL] == name]
            memory = next(note.place for note in notes if note.name == name)
            found[name] = seen = states.sight(job, pods, memory.get("failing_since"))
            if any(map(states.has_start_fault, pods)):
                memory.setdefault("failing_since", time.time())
            if seen.reason in (states.STARTING, states.NO_POD) and states.age(job) > _SECONDS_BEFORE_EVENTS:
                found[name] = seen._replace(reason=seen.reason + self._last_event(pods[-1] if pods else job))
        return found

    def _last_event(self, thing: Json) -> str:
        """A quota, a mount and a slow pull show nowhere else."""
        with contextlib.suppress(GpuhopError, IndexError):
            selector = f"--field-selector=involvedObject.uid={thing['metadata']['uid']}"
            events = self._kubectl.json("get", "events", selector)["items"]
            return f": {sorted(events, key=lambda event: event.get('lastTimestamp') or '')[-1].get('message')}"
        return ""

    def _open_tail(self, pod: Any, follow: bool) -> tuple[Tail, bool]:
        return self._kubectl.tail(pod["metadata"]["name"], follow), not follow

    def _listen(self, mirror: Mirror, note: Note, seen: Sighting) -> Sighting:
        pods: dict[str, Json] = seen.detail or {}
        running = [name for name, pod in pods.items() if states.is_running(pod)]
        note.place["pod"] = running[-1] if running else None
        if "capsules" in note.place or note.awaits_capsule:  # A requeued pod needs it too.
            self._deliver(mirror, note, running)
        self._read_feeds(mirror, note, seen, pods)
        closing = mirror.closing(note)
        if running and closing and closing["lingers"] and note.place.get("released") != closing["time"]:
            try:
                visit = self._visit(note)
                visit.catch_up(mirror, note)
                self._collect(mirror, note, visit)
            except Unreachable as error:
                return seen._replace(reason=f"its pod waits for its files to be collected, but {error}")
            note.has_gaps, note.place["released"] = False, closing["time"]
            visit.release()
            self._pacer.hurry()
        return seen

    def _deliver(self, mirror: Mirror, note: Note, running: list[str]) -> None:
        served = note.place.setdefault("capsules", [])
        for pod in (pod for pod in running if pod not in served):
            visit = Visit(self._kubectl.door(pod), note.name, self.storage_root())
            with contextlib.closing(visit):
                visit.phase()
                visit.send_capsule(mirror, f"{desk(note.name)}/capsule", with_outputs=True)
            served.append(pod)
        note.awaits_capsule = len(served) < note.place["nodes"]

    def _enter(self, note: Note) -> Visit:
        if not note.place.get("pod"):
            raise Unreachable("its pod does not run")
        return Visit(self._kubectl.door(note.place["pod"]), note.name, self.storage_root())

    def _volumes(self) -> list[request.Mount]:
        if mounts := manifest.site_mounts(self._site):
            return mounts
        raise GpuhopError(f"{self.target.name} has no storage that outlasts a pod. Set its `volume` to a claim")

    def _start_helper(self, note: Note) -> Visit:
        helper = Note(f"gpuhop-helper-{os.urandom(4).hex()}", 0, 0, time.time())
        made = self._patched(manifest.helper(helper.name, note.place["image"], self._site), [])
        notices.say(f"reaching the storage of {self.target.name} through a small pod")
        self._kubectl.run("create", "--filename=-", document=made)
        try:
            pause = 0.3
            while not (seen := self._look([helper]).get(helper.name)) or seen.state != "running":
                if not seen or seen.state == "ended" or time.time() - helper.asked > _HELPER_PATIENCE_SECONDS:
                    why = seen and (seen.failure.reason if seen.failure else seen.reason)
                    raise GpuhopError(f"the pod that was to reach the storage did not start: {why or 'it has ended'}")
                time.sleep(pause := min(pause * 1.3, 10.0))
        except BaseException:
            self._remove(helper, "job", quietly=True)
            raise
        door = self._kubectl.door(next(iter(seen.detail)))
        return Visit(door, helper.name, self.storage_root(), lambda: self._remove(helper, "job"))

    def _end(self, note: Note) -> None:
        self._remove(note, "job", "secret", "service")

    def _forget(self, note: Note) -> None:
        self._end(note)

    def _tidy(self, note: Note, seen: Sighting) -> None:
        """A finished Job stays to be looked at. One whose pod cannot start must go."""
        self._remove(note, *["job"] * seen.is_stuck, "secret", "service", quietly=not seen.is_stuck)

    def _remove(self, note: Note, *kinds: str, quietly: bool = False) -> None:
        names = [f"{kind}/{note.name}" for kind in kinds if kind != "service" or note.place.get("nodes", 1) > 1]
        with contextlib.suppress(*[GpuhopError] * quietly):
            self._kubectl.run("delete", *names, "--ignore-not-found", "--wait=false")


class _Bounded(io.BytesIO):
    def __init__(self, room: int) -> None:
        super().__init__()
        self._room = room

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._room:
            raise OverflowError
        return super().write(data)
