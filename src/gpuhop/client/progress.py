"""Keep up with a job's journals."""

from collections.abc import Callable

from ..backends.verdict import DAMAGED
from ..formats import paths
from ..formats.files import Json
from ..formats.journal import JournalParser, Ledger
from ..formats.request import Job
from ..model.status import Status
from .folder import JobFolder


class _Cursor:
    def __init__(self) -> None:
        self.parser = JournalParser()
        self.offset = 0
        self.submission = 0
        self.is_finished = False


class Progress:
    def __init__(self, folder: JobFolder, job: Job) -> None:
        self._folder = folder
        self._cursors: dict[str, _Cursor] = {}
        self.ledger = Ledger(job.total, job.shards)

    def catch_up(self, status: Status, on_event: Callable[[Json], None] = lambda event: None) -> Status:
        """Fold in what is new, and return `status` with exact counts.

        `on_event` sees the events of the newest submission, each with its "start" added.
        """
        newest = {paths.parse_start(name)[0]: name for name in status.starts}.values()
        for name in status.starts:
            cursor = self._cursors.setdefault(name, _Cursor())
            if not cursor.is_finished:
                self._read(name, cursor, status.submission, on_event)
                cursor.is_finished = cursor.is_finished or name not in newest
        if not status.has_ended:
            return status._replace(tasks=self.ledger.counts())
        self.ledger.interrupt()
        if status.starts and self.ledger.counts() != status.tasks and status.state != "lost":
            status = status._replace(state="lost", reason=DAMAGED, exit_code=None)
        return status._replace(tasks=self.ledger.counts())

    def _read(self, name: str, cursor: _Cursor, submission: int, on_event: Callable[[Json], None]) -> None:
        for chunk in self._folder.chunks(paths.journal(name), cursor.offset):
            cursor.offset += len(chunk)
            for event in cursor.parser.feed(chunk):
                if not self.ledger.apply(event):
                    continue
                if event["event"] == "begin":
                    cursor.submission = event.get("submission", 0)
                elif event["event"] == "end":
                    cursor.is_finished = True
                if cursor.submission >= submission:
                    event["start"] = name
                    on_event(event)
