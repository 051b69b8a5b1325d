"""A start's journal has one JSON event on each line. A ledger folds journals into the state of each task."""

from array import array
from typing import Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from ..system import formatting
from ..system.files import FORMAT, Json, loads, newer_format
from .call_progress import CallProgress
from .changes import Change
from .packing import Packing, parse_packing
from .spec import Job

TASK_STATES = ("pending", "running", "succeeded", "failed", "timeout", "interrupted", "oom", "pruned", "cancelled")
PENDING, RUNNING, SUCCEEDED, FAILED, TIMEOUT, INTERRUPTED, OOM, PRUNED, CANCELLED = range(len(TASK_STATES))
FAILURES = (FAILED, TIMEOUT, OOM)
UNFINISHED = (PENDING, INTERRUPTED)
DONE = (SUCCEEDED, PRUNED, CANCELLED)  # These do not fail a sweep, and run again only if they are named.
_STATE_CODES = {name: code for code, name in enumerate(TASK_STATES)}
_NO_CODE = -1


class JournalParser:
    """This parser turns bytes into events as they arrive. Torn and zero-filled stretches yield nothing."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> Iterator[Json]:
        *lines, self._partial = (self._partial + data.replace(b"\0", b"\n")).split(b"\n")
        for line in filter(None, lines):
            try:
                event = loads(line)
            except ValueError:
                continue
            if isinstance(event, dict) and isinstance(event.get("event"), str):
                version = event.get("format")
                if isinstance(version, int) and version > FORMAT:
                    raise newer_format("the job's journal", version)
                yield event


class Counts(NamedTuple):
    """Counts say how many tasks are in each state."""

    total: int
    succeeded: int
    failed: int
    running: int
    pending: int
    pruned: int = 0
    cancelled: int = 0

    @property
    def done(self) -> int:
        """This many tasks have succeeded, or were stopped on purpose."""
        return self.succeeded + self.pruned + self.cancelled

    def others(self) -> Dict[str, int]:
        """Return the count of each state but "succeeded" that has any tasks."""
        states = ("pruned", "cancelled", "failed", "running", "pending")
        return {state: getattr(self, state) for state in states if getattr(self, state)}

    def describe(self) -> str:
        parts = [f"{number:,} {state}" for state, number in self.others().items()]
        return ", ".join([f"{self.succeeded:,} of {self.total:,} succeeded", *parts])

    def shortfall(self) -> str:
        """Say why a sweep that ran to its end did not succeed."""
        text = f"{self.failed:,} of {formatting.count(self.total, 'task')} failed"
        return f"{text}, and {self.pending:,} did not finish" if self.pending else text


class TaskStatus(NamedTuple):
    """This is the state of one task, and the outcome of its last attempt."""

    task: int
    state: str
    attempts: int
    exit_code: Optional[int]
    seconds: Optional[float]
    place: str
    cause: Optional[str] = None  # The `Cause` for which the runner failed it, if it did.

    @property
    def gpus(self) -> Optional[str]:
        return self.place.partition("GPU ")[2] or None


class SearchRecord:
    """This holds what the journals say of a search: its proposals, its decisions and its results."""

    def __init__(self) -> None:
        self.proposals: Dict[int, Dict[str, str]] = {}  # The parameters of each sample, or of each call that has any.
        self.rungs: Dict[int, Dict[int, float]] = {}  # By the number of reports, and then by task.
        self.pruned_at: Dict[int, int] = {}  # The rung at which each task lost.
        self.values: Dict[int, float] = {}  # The last value of the objective, in each task's last attempt.


class Ledger:
    """A ledger holds the state of every task of a job, in 13 bytes a task."""

    def __init__(self, total: int, shards: int = 1) -> None:
        self.total = total
        self.states = bytearray(total)
        self.attempts = array("I", [0]) * total
        self.running: Dict[int, float] = {}  # When each began.
        self._shards = shards
        self._tally = [total] + [0] * (len(TASK_STATES) - 1)
        self._codes = array("h", [_NO_CODE]) * total
        self._seconds = array("f", [-1.0]) * total
        self._places = array("H", [0]) * total
        self._place_names = [""]
        self._place_numbers = {"": 0}
        self.members: Dict[int, int] = {}  # By attempt, for a task that ran on several nodes or as ranks.
        self.stopping: Dict[int, str] = {}  # For a running task that has been pruned or cancelled: which of the two.
        self.causes: Dict[int, str] = {}
        self.restarted_at: Dict[int, float] = {}  # When the last attempt began, of a task that has had several.
        self.changes_taken: Dict[int, int] = {}  # By shard: the last change that its journals hold.
        self.packings: Dict[Tuple[int, str], Packing] = {}  # The latest, by shard and model of GPU.
        self.crowded_attempts = 0
        self.search = SearchRecord()
        self.calls = CallProgress()

    @classmethod
    def of(cls, job: Job, shard: Optional[int] = None) -> "Ledger":
        """Return a job's ledger before any start, in which only the tasks inherited by `--from` have succeeded."""
        ledger = cls(job.total, job.shards)
        for first, last in job.done:
            for task in range(first, last + 1):
                if shard is None or task % job.shards == shard:
                    ledger._set(task, SUCCEEDED)
        return ledger

    def apply(self, event: Json) -> bool:
        """Apply one event. Return False if it is damaged."""
        try:
            kind = event["event"]
            if kind == "started":
                task = self._record_attempt(event)
                self.running[task] = float(event["time"])
                self._codes[task] = _NO_CODE
                self._set(task, RUNNING)
                if event["attempt"]:
                    self.restarted_at[task] = self.running[task]
                    self.causes.pop(task, None)
                    self.search.values.pop(task, None)
                if "members" in event:
                    self.members[event["attempt"]] = int(event["members"])
            elif kind == "ended":
                task = self._record_attempt(event)
                self._codes[task] = _NO_CODE if event["code"] is None else event["code"]
                self._seconds[task] = event["seconds"]
                self._set(task, PENDING if event.get("retry") else _STATE_CODES[event["outcome"]])
                self.calls.set_result(task, event.get("result"))
                if "cause" in event:
                    self.causes[task] = str(event["cause"])
                if "crowded" in event:
                    self.crowded_attempts += 1
                if "value" in event:
                    self.search.values[task] = float(event["value"])
            elif kind == "changed":
                self._take_change(event)
            elif kind == "calls":
                self._take_calls(event)
            elif kind == "rung":
                self._record_rung(event)
            elif kind == "proposed":
                self.search.proposals[int(event["sample"])] = dict(event["parameters"])
            elif kind == "packing":
                self.packings[event["shard"], event["gpu"]] = parse_packing(event)
            elif kind == "reopened":
                self._reopen(event.get("tasks"), event["shard"])
            elif kind in ("begin", "end"):
                self.interrupt(event["shard"])
        except (KeyError, IndexError, TypeError, ValueError, OverflowError):
            return False
        return True

    def replay(self, chunks: Iterable[bytes]) -> None:
        """Apply all the events of one journal, given as chunks of bytes."""
        parser = JournalParser()
        for chunk in chunks:
            for event in parser.feed(chunk):
                self.apply(event)

    def interrupt(self, shard: Optional[int] = None) -> None:
        """Mark the running tasks, of one shard or of all, as interrupted, since their start is over.

        One that was being pruned or cancelled gets that state.
        """
        for task in list(self.running):
            if shard is None or task % self._shards == shard:
                self._seconds[task] = -1.0
                self._set(task, _STATE_CODES[self.stopping.get(task, "interrupted")])

    def anticipate(self, changes: Sequence[Change], shard: Optional[int] = None) -> None:
        """Show the changes that a runner has yet to take up: their new tasks, and those cancelled that do not run."""
        for change in changes:
            self.grow(change.total)
            for task in change.cancelled:
                own = task % self._shards
                is_new = change.number > self.changes_taken.get(own, 0)
                if is_new and shard in (None, own) and self.states[task] in UNFINISHED:
                    self._set(task, CANCELLED)

    def counts(self, shard: Optional[int] = None) -> Counts:
        """Count the tasks in each state. With `shard`, the ledger must hold only that shard's journals."""
        total = self.total if shard is None else len(range(shard, self.total, self._shards))
        succeeded, running = self._tally[SUCCEEDED], self._tally[RUNNING]
        failed = sum(self._tally[state] for state in FAILURES)
        pruned, cancelled = self._tally[PRUNED], self._tally[CANCELLED]
        pending = total - succeeded - failed - running - pruned - cancelled
        return Counts(total, succeeded, failed, running, pending, pruned, cancelled)

    def tasks_in(self, state: int) -> Iterator[int]:
        task = self.states.find(state)
        while task >= 0:
            yield task
            task = self.states.find(state, task + 1)

    def status(self, task: int, now: float) -> TaskStatus:
        code = self._codes[task]
        seconds = max(0.0, now - self.running[task]) if task in self.running else self._seconds[task]
        return TaskStatus(
            task=task,
            state=TASK_STATES[self.states[task]],
            attempts=self.attempts[task],
            exit_code=None if code == _NO_CODE else code,
            seconds=None if seconds < 0 else round(seconds, 3),
            place=self._place_names[self._places[task]],
            cause=self.causes.get(task),
        )

    def _record_attempt(self, event: Json) -> int:
        """Record the attempt and the place that an event names, and return its task."""
        task: int = event["task"]
        if task < 0:
            raise IndexError(task)
        self.attempts[task] = max(self.attempts[task], event["attempt"] + 1)
        place = event.get("place")
        if isinstance(place, str):
            if place not in self._place_numbers:
                self._place_numbers[place] = len(self._place_names)
                self._place_names.append(place)
            self._places[task] = self._place_numbers[place]
        return task

    def _take_change(self, event: Json) -> None:
        self.grow(event["total"])
        for task in event["cancelled"]:
            if self.states[task] == RUNNING:
                self.stopping[task] = "cancelled"
            elif self.states[task] in UNFINISHED:
                self._set(task, CANCELLED)
        self.changes_taken[event["shard"]] = int(event["number"])

    def _take_calls(self, event: Json) -> None:
        self.grow(event["total"])
        for task in event.get("withdrawn", ()):
            self._set(task, CANCELLED)
        self.calls.bytes_read = int(event["read"])
        self.calls.client_is_gone = bool(event.get("client_is_gone"))

    def _record_rung(self, event: Json) -> None:
        task, reports = int(event["task"]), int(event["reports"])
        self.search.rungs.setdefault(reports, {})[task] = float(event["value"])
        if event["pruned"]:
            self.search.pruned_at[task] = reports
            self.stopping.setdefault(task, "pruned")

    def grow(self, total: int) -> None:
        """Add pending tasks, until there are that many."""
        added = total - self.total
        if added > 0:
            self.states += bytes(added)
            self.attempts += array("I", [0]) * added
            self._codes += array("h", [_NO_CODE]) * added
            self._seconds += array("f", [-1.0]) * added
            self._places += array("H", [0]) * added
            self._tally[PENDING] += added
            self.total = total

    def _reopen(self, tasks: Optional[List[int]], shard: int) -> None:
        """Make those tasks pending again or, with None, all the failed tasks of the shard."""
        if tasks is None:
            tasks = [t for state in FAILURES for t in self.tasks_in(state) if t % self._shards == shard]
        for task in tasks:
            self._set(task, PENDING)
            self.causes.pop(task, None)

    def _set(self, task: int, state: int) -> None:
        self._tally[self.states[task]] -= 1
        self._tally[state] += 1
        self.states[task] = state
        if state != RUNNING:
            self.running.pop(task, None)
            self.stopping.pop(task, None)
