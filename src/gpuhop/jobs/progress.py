"""This module reads a job's journals as they grow."""

from collections import deque
from collections.abc import Callable, Iterable

from ..backends.state import DAMAGED
from ..backends.store import JobStore
from ..model.status import Status
from ..remote.jobdir import changes, paths
from ..remote.jobdir.changes import Change
from ..remote.jobdir.journal import JournalParser, Ledger
from ..remote.jobdir.spec import Job
from ..remote.jobdir.tasks import TaskList
from ..remote.system.files import Json


class StartProgress:
    """This records how far one start's journal has been read, and those of its events that the ledger has not."""

    def __init__(self) -> None:
        self.parser = JournalParser()
        self.events: deque[Json] = deque()
        self.offset = 0
        self.submission = 0
        self.began = 0.0
        self.is_current = False  # Whether its shard has been seen to run it.
        self.is_finished = False
        self.findings: list[Json] = []
        self.first_attempt: int | None = None  # Of the first task that it ran.
        self.end: Json | None = None

    def take_note(self, event: Json) -> None:
        kind = event["event"]
        if kind == "begin":
            self.submission = event.get("submission", 0)
            self.began = event.get("time", 0.0)
        elif kind == "finding":
            self.findings.append(event)
        elif kind == "started" and self.first_attempt is None:
            self.first_attempt = event["attempt"]
        elif kind == "end":
            self.end = event


class Progress:
    """A `Progress` keeps a job's `Ledger` and `TaskList` up to date with its journals and its changes."""

    def __init__(self, store: JobStore, job: Job) -> None:
        self._store = store
        self._takes_calls = job.takes_calls
        self._cursors: dict[str, StartProgress] = {}
        self.ledger = Ledger.of(job)
        self.tasks = TaskList(job.tasks, store.open, self.ledger.search.proposals)
        self.changes: list[Change] = []

    @property
    def newest_submission(self) -> int:
        """This is the newest submission for which a runner has begun a journal."""
        return max((cursor.submission for cursor in self._cursors.values()), default=0)

    def of_start(self, name: str) -> StartProgress:
        return self._cursors.setdefault(name, StartProgress())

    def catch_up(self, status: Status, on_event: Callable[[Json], None] = lambda event: None) -> Status:
        """Apply the journals' new events, and return `status` with exact counts.

        `on_event` sees the events of the newest submission, each with its "start" added.
        """
        self._read_changes(status.changes)
        newest = paths.newest_starts(status.starts)
        unread = [name for name in status.starts if not self.of_start(name).is_finished]
        journals = self._store.read_all([(paths.journal(name), self._cursors[name].offset) for name in unread])
        for name, chunks in zip(unread, journals, strict=True):
            cursor = self._cursors[name]
            # A shard may still run under an earlier submission, when `extend` has submitted another again.
            shard = paths.parse_start(name)[0]
            cursor.is_current |= name in newest and len(status.shards) > 1 and status.shards[shard] == "running"
            self._read(name, chunks, status.submission, on_event)
            cursor.is_finished = cursor.is_finished or name not in newest
        if status.has_ended:
            self.ledger.interrupt()
        if self._takes_calls:
            self.ledger.grow(status.counted.total)
        self.ledger.anticipate(self.changes)
        counts = self.ledger.counts()
        if status.state == "queued":  # Nothing runs, whatever a journal that was cut off says.
            counts = counts._replace(running=0, pending=counts.pending + counts.running)
        elif status.has_ended and counts != status.counted and status.state != "lost":
            status = status._replace(state="lost", reason=DAMAGED.reason, cause=None, exit_code=None, is_final=False)
        return status._replace(counted=counts)

    def _read_changes(self, count: int) -> None:
        if count > len(self.changes):
            for change in self._store.call(changes.read, len(self.changes), count):
                self.changes.append(change)
                self.tasks.add(change)

    def _read(self, name: str, chunks: Iterable[bytes], submission: int, on_event: Callable[[Json], None]) -> None:
        cursor = self._cursors[name]
        self._deliver(name, cursor, submission, on_event)
        for chunk in chunks:
            cursor.offset += len(chunk)
            cursor.events.extend(cursor.parser.feed(chunk))
            self._deliver(name, cursor, submission, on_event)

    def _deliver(self, name: str, cursor: StartProgress, submission: int, on_event: Callable[[Json], None]) -> None:
        """Apply the cursor's queued events to the ledger, and pass them to `on_event`.

        An event leaves the queue only once it is handled, which a dropped connection can prevent.
        """
        while cursor.events:
            event = cursor.events[0]
            if self.ledger.apply(event):
                cursor.take_note(event)
                if event["event"] == "changed":  # It may be newer than the status.
                    self._read_changes(event["number"])
                if cursor.submission >= submission or cursor.is_current:
                    event["start"] = name
                    on_event(event)
                cursor.is_finished = event["event"] == "end"
            cursor.events.popleft()
