"""The coordinator owns the life of a start: its agents, its deadline, and how it ends."""

import os
import signal
import time
from typing import Callable, List, Optional, Tuple

from ..formats import paths, wording
from ..formats.errors import GpuhopError, explain
from ..formats.files import FORMAT, Json
from ..formats.journal import Ledger
from ..formats.request import Job, Submission
from . import starts, workspace
from .agent import Agent
from .dispatcher import Dispatcher, Node
from .loop import Loop
from .recorder import Recorder
from .survivors import end_survivors

_CANCEL_POLL_SECONDS = 1.0


class Coordinator:
    def __init__(self, loop: Loop, start: starts.Start, job: Job, submission: Submission) -> None:
        self._loop = loop
        self._start = start
        self._job = job
        self._submission = submission
        self._nodes: List[Node] = []
        self._stop: Optional[Tuple[str, str]] = None  # The state and the reason.
        self._is_closing = False
        self._has_settled = False
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.on_signal(number, self._signalled)
        loop.on_signal(signal.SIGHUP, lambda: None)
        self._ledger = _recover_ledger(start, job)
        self._recorder = Recorder(loop, start, self._ledger, lambda reason: self.stop("failed", reason))
        self._dispatcher = Dispatcher(loop, start, job, submission, self._ledger, self._recorder)

    def run(self, settled: Callable[[], None]) -> None:
        """`settled` is called once the job runs, or it is known why it does not."""
        self._begin()
        while True:
            if self._stop is None:
                self._dispatcher.dispatch()
            if not self._is_closing and (self._stop or self._dispatcher.is_done):
                self._close()
            self._recorder.flush()
            if self._is_closing and all(node.is_closed for node in self._nodes):
                break
            if self._has_settled:
                self._has_settled = False
                self._recorder.summarize()
                settled()
            self._loop.turn()
        self._recorder.finish(*self._result())

    def stop(self, state: str, reason: str) -> None:
        if self._stop is None:
            self._stop = (state, reason)
            self._loop.after(0, lambda: None)  # So that the loop does not sleep on it.
        if self._nodes and not self._is_closing:
            self._close()

    def _begin(self) -> None:
        start, settings = self._start, self._submission.settings
        self._recorder.record(
            {
                "event": "begin",
                "format": FORMAT,
                "shard": start.shard,
                "submission": start.submission,
                "time": time.time(),
            }
        )
        tasks = self._dispatcher.reopen()
        self._recorder.flush()
        self._poll_for_cancel()
        try:
            end_survivors(start.folder, start.former, settings.grace)
            workspace.prepare(start.folder, self._job)
        except GpuhopError as error:
            self.stop("failed", str(error))
        except OSError as error:
            self.stop("failed", explain(error, start.folder))
        if self._stop is None and tasks:
            self._add_node(tasks)

    def _add_node(self, tasks: int) -> None:
        opening = {
            "folder": self._start.folder,
            "start": self._start.name,
            "node": len(self._nodes),
            "tasks": tasks,
            "job": self._job._replace(tasks={})._asdict(),
            "settings": self._submission.settings._asdict(),
        }
        agent = Agent(self._loop, lambda message: self._receive(node, message), opening)
        node = Node(len(self._nodes), agent.receive)
        self._nodes.append(node)

    def _receive(self, node: Node, message: Json) -> None:
        kind = message["is"]
        if kind == "ended":
            self._dispatcher.ended(node, message)
        elif kind == "slots":
            self._dispatcher.add_slots(node, message["slots"])
        elif kind == "granted":
            node.capacity, node.slot_is_core = message["slots"], message["cores"]
            self._set_state("running", None)
            if self._submission.settings.time:
                self._loop.after(self._submission.settings.time, self._time_is_up)
        elif kind == "waiting":
            self._set_state("queued", message["reason"])
        elif kind == "note":
            self._recorder.note(message["text"])
        elif kind == "failed":
            self.stop("failed", message["reason"])
        elif kind == "closed":
            node.is_closed = True

    def _set_state(self, state: str, reason: Optional[str]) -> None:
        self._recorder.set_state(state, reason)
        self._has_settled = True

    def _close(self) -> None:
        self._is_closing = True
        self._dispatcher.close()
        for node in self._nodes:
            node.send({"do": "close", "early": self._stop is not None})

    def _time_is_up(self) -> None:
        self.stop("timeout", f"reached its time limit of {wording.duration(self._submission.settings.time or 0)}")

    def _signalled(self) -> None:
        self._poll_for_cancel()
        self.stop("cancelled", "its runner was stopped by a signal from outside gpuhop")

    def _poll_for_cancel(self) -> None:
        """The file reaches us from hosts that a signal cannot."""
        if os.path.exists(f"{self._start.folder}/{paths.cancellation(self._submission.number)}"):
            self.stop("cancelled", "cancelled by the user")
        else:
            self._loop.after(_CANCEL_POLL_SECONDS, self._poll_for_cancel)

    def _result(self) -> Tuple[str, Optional[str], Optional[int]]:
        counts = self._ledger.counts(self._start.shard)
        if counts["succeeded"] == counts["total"]:
            return "succeeded", None, 0
        if self._stop:
            return self._stop[0], self._stop[1], None
        if self._job.kind == "run":
            code = self._ledger.status(0, 0.0).exit_code
            return "failed", wording.exit_code(code or 1), code
        return "failed", wording.shortfall(counts), 1


def _recover_ledger(start: starts.Start, job: Job) -> Ledger:
    ledger = starts.replay(start.folder, job, start.former)
    # A log proves an attempt that a damaged journal has forgotten, and must not be written to again.
    if start.former and os.path.isdir(f"{start.folder}/{paths.LOGS}"):
        for entry in os.scandir(f"{start.folder}/{paths.LOGS}"):
            task, attempt = (entry.name.split(".") + [""])[:2]
            if task.isdigit() and attempt.isdigit() and int(task) < job.total:
                ledger.attempts[int(task)] = max(ledger.attempts[int(task)], int(attempt) + 1)
    return ledger
