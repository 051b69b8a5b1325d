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
from ...remote.jobdir.pod_spec import Order, desk
from ...remote.jobdir.spec import Settings
from ...remote.system.errors import GpuhopError
from ...transport import Transport, Unreachable
from ...transport.home import home
from ...transport.local import LocalTransport
from .. import state as verdict
from ..base import Access, Backend, Pacer, Plan
from ..state import Verdict
from . import request, states, volumes
from .connection import Storage, Visit
from .mirror import Mirror, Note

LATE_ARRIVAL_SECONDS = 3600.0  # How long a request that got no answer may still turn into a pod.
_TENDING_SECONDS = 2.0
_LAST_MOMENTS_SECONDS = 5.0  # From a pod's last word to the end of its bill.
_LARGE_BYTES = 64 << 20


class Sighting(NamedTuple):
    """What the service says of one shard's submission."""

    native_id: str | None
    state: str  # queued, running or ended
    reason: str | None = None
    failure: Verdict | None = None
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
        self._site = target.settings
        self._pacer = Pacer()
        self._sightings: dict[str, Sighting] = {}
        self._visits: dict[str, Visit] = {}
        self._helpers: dict[str, Visit] = {}
        self._is_following = False
        self._tended_at = 0.0
        atexit.register(self._leave)

    # What each service does in its own way.

    def _launch(self, mirror: Mirror, plan: Plan, note: Note, secrets: Mapping[str, str]) -> None:
        """Saves the note before it asks. Raises Unreachable if the answer is unclear."""
        raise NotImplementedError

    def _look(self, notes: Sequence[Note]) -> dict[str, Sighting]:
        """By name, of those that the service knows."""
        raise NotImplementedError

    def _listen(self, mirror: Mirror, note: Note, seen: Sighting) -> Sighting:
        """Take in what the pod has to tell. Returns the sighting as it is after that."""
        raise NotImplementedError

    def _enter(self, note: Note) -> Visit:
        """A session in the pod that runs."""
        raise GpuhopError(f"{self.service} lets no client into a running job")

    def _start_helper(self, note: Note) -> Visit:
        """A session in a small pod that has the job's storage."""
        raise NotImplementedError

    def _volumes(self) -> list[request.Mount]:
        """What such a pod has mounted."""
        return [request.Mount(self._site.get("volume", "gpuhop"), self.storage_root())]

    def _access(self, is_written: bool) -> Access:
        place = {"image": request.image(Settings(), self._site)}
        terms = [("machine", "a small one without GPUs, for as long as the copy takes")]
        return Access(lambda: self._helping(self._volumes()[-1].source, place), terms * (Can.PAID in self.capabilities))

    def _end(self, note: Note) -> None:
        """Have the service drop it, now."""
        raise NotImplementedError

    def _tidy(self, note: Note, seen: Sighting) -> None:
        """After it has ended."""

    def _ask_to_stop(self, mirror: Mirror, note: Note) -> None:
        self._visit(note).cancel(mirror, note)

    def _storage(self, note: Note) -> Storage:
        key = str(note.volume)
        if key in self._helpers and self._helpers[key].is_stale:
            self._helpers.pop(key).close()
        if key not in self._helpers:
            self._helpers[key] = self._start_helper(note)
        self._helpers[key].phase()
        return self._helpers[key]

    # What they share.

    def locate(self, typed: list[str], base: str | None) -> list[tuple[str, bool]]:
        return request.locate(typed, base)

    def access(self, path: str, is_written: bool) -> Access:
        volumes.check_lasts(self.target.name, path, self._volumes(), is_written)
        return self._access(is_written)

    @contextlib.contextmanager
    def _helping(self, volume: str | None, place: dict[str, Any]) -> Iterator[Transport]:
        """A small pod that has the storage, for no job."""
        with self._start_helper(Note("", 0, 0, time.time(), volume, place=place)).attended() as transport:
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
                note = Note(name, submission.number, shard, time.time(), rate=plan.rate)
                note.budget = submission.settings.budget or 0.0
                try:
                    if failure:  # The rest would fare no better.
                        self._close(mirror, note, failure)
                    else:
                        self._launch(mirror, plan, note, secrets)
                except Unreachable as error:
                    return str(error)
                except GpuhopError as error:
                    if not count:
                        submissions.withdraw(mirror.folder, submission.number)
                        raise
                    self._close(mirror, note, Verdict("failed", str(error)))
                    notices.say(f"warning: only {count} of the pods could be had. `resume` submits the rest: {error}")
                failure = Verdict(*note.failure) if note.is_closed and note.failure else None
                mirror.save(note)
                self._tend_others(mirror, note)
        return None

    def status(self, records: Sequence[Record], patiently: bool = False) -> list[Status]:
        mirrors = [Mirror(record.folder) for record in records]
        self._is_following = patiently
        troubles = self._refresh(mirrors, may_reuse=patiently and not self._pacer.is_due)
        if troubles and patiently:
            raise next(iter(troubles.values()))
        for key in [key for key, helper in self._helpers.items() if helper.is_stale]:
            self._helpers.pop(key).close()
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
        newest = {note.shard: note.submission for note in mirror.notes()}
        for number in {status.submission, *(newest[shard] for shard in status.awaits_client if shard in newest)}:
            submissions.mark_cancelled(mirror.folder, number)
        with mirror.lock(wait=True):
            for note in (note for note in mirror.notes() if not note.is_closed):
                submissions.mark_cancelled(mirror.folder, note.submission)
                is_at_work = note.state in ("running", "unknown") and not note.awaits_capsule
                if not (is_at_work and self._has_heard_cancel(mirror, note)):
                    self._drop(mirror, note)
        # Once the runner has stopped, the time that its files take to arrive does not count.
        deadline = time.monotonic() + grace + 20
        while any(not note.is_closed for note in mirror.notes()) and time.monotonic() < deadline:
            self.status([status.record], patiently=True)
            time.sleep(0.2)
        with mirror.lock(wait=True):
            for note in (note for note in mirror.notes() if not note.is_closed):
                self._drop(mirror, note)

    def _has_heard_cancel(self, mirror: Mirror, note: Note) -> bool:
        for pause in (0, 1, 2, 4):
            time.sleep(pause)
            try:
                self._ask_to_stop(mirror, note)
                return True
            except GpuhopError as error:
                why = error
        loss = "" if note.is_durable else ", and the files that it keeps go with it"
        notices.say(f"warning: the pod of job {mirror.id} is ended with no time to save{loss}, since {why}")
        return False

    def gather(self, record: Record, globs: list[str] | None) -> list[str]:
        self.status([record])
        mirror, missed = Mirror(record.folder), []
        with mirror.lock(wait=True):
            notes = list({note.shard: note for note in mirror.notes() if note.has_started}.values())
            live = [note for note in notes if note.state == "running" and not note.is_closed]
            unsure = [note for note in notes if globs or not mirror.closing(note) or mirror.lacks(note)]
            lasting = [note for note in unsure if note.is_durable and note.has_started]
            for note in live:
                missed += self._live_storage(note).gather(mirror, globs)
            if lasting and not live:
                missed += self._storage(lasting[-1]).gather(mirror, globs)
            for note in (note for note in unsure if note.is_closed and not note.is_durable):
                missed += [] if globs else [name.removeprefix(f"{paths.CODE}/") for name in mirror.lacks(note)]
                if globs:
                    notices.say("the pod is gone, and with no volume only the files that the job kept outlast it")
        return missed

    def enter(self, record: Record) -> tuple[Transport, str] | None:
        for note in (note for note in Mirror(record.folder).notes() if note.state == "running"):
            with contextlib.suppress(GpuhopError):
                return self._visit(note).transport, f"{self.storage_root()}/jobs/{record.id}"
        return None

    def is_private(self, record: Record) -> bool:
        mirror = Mirror(record.folder)
        if not self.shares_storage:
            return super().is_private(record)
        for note in (note for note in mirror.notes() if note.state == "running" and note.is_durable):
            with contextlib.suppress(GpuhopError):  # Then nothing can be read from it either.
                self._visit(note).note_access(mirror)
        return not mirror.was_shared() and super().is_private(record)

    def has_unfetched(self, record: Record) -> bool:
        mirror = Mirror(record.folder)
        lasting = {note.shard: note for note in mirror.notes() if note.is_durable and note.has_started}.values()
        more = any((mirror.closing(note) or {"has_more": True})["has_more"] or mirror.lacks(note) for note in lasting)
        return more or super().has_unfetched(record)

    def delete(self, record: Record, newest: int | None = None) -> None:
        mirror = Mirror(record.folder)
        notes = mirror.notes()
        for note in notes:
            self._forget(note)
        if lasting := [note for note in notes if note.is_durable and note.has_started]:
            self._storage(lasting[-1]).remove(mirror)
        super().delete(record, newest)

    def _forget(self, note: Note) -> None:
        """Remove what the service still shows of a job that has ended."""

    def _live_storage(self, note: Note) -> Storage:
        return self._visit(note)

    def _order(self, mirror: Mirror, note: Note) -> Order:
        return Order(
            name=note.name,
            service=self.service,
            folder=f"{self.storage_root()}/jobs/{mirror.id}",
            submission=note.submission,
            shard=note.shard,
            capsule=f"{desk(note.name)}/capsule",
            is_durable=note.is_durable,
            linger=request.linger(self._site),
        )

    def _visit(self, note: Note) -> Visit:
        if note.name not in self._visits:
            self._visits[note.name] = self._enter(note)
        try:
            self._visits[note.name].phase()
        except GpuhopError:
            del self._visits[note.name]
            raise
        return self._visits[note.name]

    def _refresh(self, mirrors: Sequence[Mirror], may_reuse: bool, may_rent: bool = True) -> dict[str, GpuhopError]:
        """Returns what went wrong with single jobs, by id."""
        with contextlib.ExitStack() as locks:
            busy = [mirror for mirror in mirrors if any(not note.is_closed for note in mirror.notes())]
            ours = [mirror for mirror in busy if locks.enter_context(mirror.lock(wait=False))]
            pairs = [(mirror, note) for mirror in ours for note in mirror.notes() if not note.is_closed]
            return self._refresh_locked(pairs, may_reuse, may_rent)

    def _refresh_locked(
        self, pairs: list[tuple[Mirror, Note]], may_reuse: bool, may_rent: bool
    ) -> dict[str, GpuhopError]:
        before, troubles = copy.deepcopy([note for _, note in pairs]), {}
        if pairs and not (may_reuse and all(note.name in self._sightings for _, note in pairs)):
            self._sightings = self._look([note for _, note in pairs])
            self._pacer.asked()
        for (mirror, note), former in zip(pairs, before, strict=True):
            try:
                self._keep_up(mirror, note, may_rent)
            except GpuhopError as error:
                troubles[mirror.id] = error
            finally:
                if note != former:
                    mirror.save(note)
        return troubles

    def _tend_others(self, mirror: Mirror, launching: Note) -> None:
        """While one shard is launched, those before it may finish, and wait to be collected."""
        if launching.shard and time.monotonic() - self._tended_at > _TENDING_SECONDS:
            others = [(mirror, note) for note in mirror.notes() if not note.is_closed and note.name != launching.name]
            with contextlib.suppress(GpuhopError):
                self._refresh_locked(others, may_reuse=not self._pacer.is_due, may_rent=False)
            self._tended_at = time.monotonic()

    def _keep_up(self, mirror: Mirror, note: Note, may_rent: bool) -> None:
        seen = self._sightings.get(note.name)
        if seen is None and note.native_id is None:
            note.state = "ended"
            if time.time() - note.asked > LATE_ARRIVAL_SECONDS:
                self._drop(mirror, note)
            return
        seen = seen or Sighting(note.native_id, "ended")
        note.native_id = seen.native_id
        is_superseded = any(n.shard == note.shard and n.submission > note.submission for n in mirror.notes())
        if is_superseded and seen.state != "ended":
            notices.say(f"{note.name} turned up after its job had been resumed, and is being ended")
            self._drop(mirror, note)
            return
        seen = self._listen(mirror, note, seen)
        note.state, note.reason = seen.state, seen.reason
        note.has_started = note.has_started or seen.has_started
        if seen.state != "ended":
            return
        note.failure = note.failure or (list(seen.failure) if seen.failure else None)
        note.ended = note.ended or seen.ended or min(time.time(), note.deadline or time.time())
        self._tidy(note, seen)
        if note.is_durable and note.has_started and (note.has_gaps or not mirror.has_result(note)):
            if not may_rent:
                return
            self._read_storage(mirror, note)
        if not seen.ended and (closing := mirror.closing(note)) and note.is_durable:
            note.ended = min(note.ended, closing["time"] + _LAST_MOMENTS_SECONDS)
        self._close(mirror, note)

    def _read_storage(self, mirror: Mirror, note: Note) -> None:
        try:
            storage = self._storage(note)
            storage.catch_up(mirror, note)
            self._collect(mirror, note, storage)
        except GpuhopError as error:
            if not mirror.has_result(note):
                raise Unreachable(f"its pod has ended, and its result cannot be read from storage: {error}") from None
            notices.say(f"warning: parts of the logs of job {mirror.id} are only on its storage: {error}")

    def _collect(self, mirror: Mirror, note: Note, storage: Storage) -> None:
        """The kept files, while they can be had. Large ones that are safe on a volume wait for `fetch`."""
        kept = (mirror.closing(note) or {}).get("kept", {})
        size = sum(kept[name][0] for name in mirror.lacks(note))
        if size > _LARGE_BYTES and not note.is_durable:
            notices.say(f"collecting {show_size(size)} from the pod of job {mirror.id}, before it goes")
        if mirror.lacks(note) and (size <= _LARGE_BYTES or not note.is_durable):
            storage.gather(mirror, None)

    def _drop(self, mirror: Mirror, note: Note, failure: Verdict | None = None) -> None:
        self._end(note)
        self._close(mirror, note, failure)

    def _close(self, mirror: Mirror, note: Note, failure: Verdict | None = None) -> None:
        note.state, note.is_closed, note.ended = "ended", True, note.ended or time.time()
        note.failure = list(failure) if failure else note.failure
        if visit := self._visits.pop(note.name, None):
            visit.close()
        mirror.save(note)

    def _judge(self, record: Record, mirror: Mirror, facts: dict[str, Any]) -> Status:
        notes = mirror.notes()
        for number, shard in enumerate(facts.get("shards", [])):
            shard["note"] = next((n for n in notes if (n.submission, n.shard) == (shard["submission"], number)), None)
            shard["closing"] = shard["note"] and mirror.closing(shard["note"])
            shard["lacks"] = shard["note"] and not shard["note"].is_durable and mirror.lacks(shard["note"])
            shard["is_being_made"] = submissions.is_being_made(mirror.folder, shard["submission"])
        judge = functools.partial(states.judge, is_run=record.kind == "run", service=self.service)
        status = verdict.combine(record, facts, judge)
        verdicts = [judge(shard) for shard in facts.get("shards", [])]
        billing = [note for note in notes if note.began and not note.ended]
        return status._replace(
            is_elsewhere=False,
            is_final=status.has_ended and status.state != "lost" and all(note.is_closed for note in notes),
            cost=sum(note.cost for note in notes) if any(note.rate for note in notes) else None,
            rate=sum(note.rate for note in billing),
            committed=sum(max(note.budget - note.cost, 0.0) for note in billing),
            awaits_client=tuple(number for number, each in enumerate(verdicts) if each.awaits_client),
        )

    def _leave(self) -> None:
        for visit in [*self._visits.values(), *self._helpers.values()]:
            visit.close()
