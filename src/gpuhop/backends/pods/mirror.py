"""A mirror is the client's copy of a job folder that it cannot reach directly, with its records of the job's pods."""

import contextlib
import dataclasses
import fcntl
import functools
import os
import time
from collections.abc import Iterator
from typing import Any

from ...model.parsers import show_size
from ...remote.jobdir import changes, paths, shard_state
from ...remote.jobdir.changes import Change
from ...remote.jobdir.pod_spec import ExitManifest
from ...remote.jobdir.result import Outcome
from ...remote.jobdir.spec import Job, read_job
from ...remote.pod import log_stream
from ...remote.system import files
from ...remote.system.causes import Cause, cause_of_old_reason, parse_cause
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport.transfer import destination

_MIRRORED = (paths.STARTS, paths.LOGS, paths.OUT, paths.CODE, paths.WORK)
_SHARED = "shared"


@dataclasses.dataclass
class PodRecord:
    """A `PodRecord` tracks one submission of one shard. It is saved before the service is asked for the pod."""

    name: str
    submission: int
    shard: int
    asked: float
    volume: str | None = None  # The persistent storage that holds its job folder.
    may_requeue: bool = False  # Whether the client may requeue it.
    place: Json = dataclasses.field(default_factory=dict)  # Backend-specific data.
    native_id: str | None = None
    state: str = "queued"
    reason: str | None = "starting"
    cause: Cause | None = Cause.STARTING
    failure: list[Any] | None = None  # The failure that the service reported, as `fail` stores it.
    ending_cause: Cause | None = None  # The code for `failure`, or else for `last_words`.
    last_words: str | None = None  # The pod's last plain line of output, or why the client ended it.
    has_started: bool = False  # Also true if it may have started.
    awaits_capsule: bool = False  # The client has yet to send the job archive.
    lines: dict[str, int] = dataclasses.field(default_factory=dict)  # The last line number read, by pod.
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)  # Bytes that are missing from each log.
    has_gaps: bool = False
    rate: float = 0.0
    budget: float = 0.0
    spent: float = 0.0  # On machines that were given up before this one.
    began: float | None = None  # When billing began.
    ended: float | None = None  # When billing ended.
    deadline: float = 0.0  # When its budget is spent.
    is_closed: bool = False  # Nothing more is to be learnt from the service.

    @classmethod
    def from_json(cls, document: Json) -> "PodRecord":
        """Read a record that any release has written."""
        known = {field.name for field in dataclasses.fields(cls)}
        record = cls(**{key: value for key, value in document.items() if key in known})
        if "cause" in document:
            record.cause, record.ending_cause = parse_cause(record.cause), parse_cause(record.ending_cause)
        else:
            record.cause = cause_of_old_reason(record.reason)
            record.ending_cause = cause_of_old_reason(record.failure[1] if record.failure else record.last_words)
        return record

    def set_state(self, state: str, reason: str | None, cause: Cause | None = None) -> None:
        self.state, self.reason, self.cause = state, reason, cause

    def fail(self, outcome: Outcome) -> None:
        """Store a failure in the record."""
        self.failure, self.ending_cause = [outcome.state, outcome.reason, outcome.exit_code], outcome.cause

    @property
    def failure_outcome(self) -> Outcome | None:
        if not self.failure:
            return None
        state, reason, exit_code = self.failure[:3]
        return Outcome(state, reason, self.ending_cause, exit_code)

    @property
    def is_durable(self) -> bool:
        return self.volume is not None

    @property
    def cost(self) -> float:
        if not self.began:
            return self.spent
        seconds = max((self.ended or time.time()) - self.began, 0)
        return self.spent + self.rate * seconds / 3600


class Mirror:
    """A `Mirror` reads and writes the client's copy of one job folder."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.id = os.path.basename(folder)

    @functools.cached_property
    def job(self) -> Job:
        return read_job(self.folder)

    @contextlib.contextmanager
    def lock(self, wait: bool) -> Iterator[bool]:
        """Lock the mirror, so that one command at a time writes to it. Yield False if another holds the lock."""
        with open(f"{self.folder}/lock", "a") as file:
            is_ours = True
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:  # Some file systems have no locks.
                is_ours = not isinstance(error, BlockingIOError)
            yield is_ours

    def pod_records(self) -> list[PodRecord]:
        """Return the records of the job's pods, oldest first."""
        names = [name for name in files.list_folder(f"{self.folder}/{paths.SUBMISSIONS}") if name.endswith(".pod")]
        documents = filter(None, (self._document(f"{paths.SUBMISSIONS}/{name}") for name in names))
        found = map(PodRecord.from_json, documents)
        return sorted(found, key=lambda pod_record: (pod_record.submission, pod_record.shard))

    def save(self, pod_record: PodRecord) -> None:
        path = f"{self.folder}/{paths.pod_record(pod_record.submission, pod_record.shard)}"
        files.write_atomically(path, files.pack(dataclasses.asdict(pod_record)))

    def others(self) -> list["Mirror"]:
        """Return the mirrors of all other jobs."""
        jobs = os.path.dirname(self.folder)
        return [Mirror(f"{jobs}/{name}") for name in files.list_folder(jobs) if name != self.id]

    def is_waiting(self) -> bool:
        """Tell whether a pod of this job has yet to start."""
        return any(not (pod_record.has_started or pod_record.is_closed) for pod_record in self.pod_records())

    def mark_shared(self) -> None:
        """Record that other users could write to the real folder."""
        open(f"{self.folder}/{_SHARED}", "w").close()

    def was_shared(self) -> bool:
        """Tell whether others could write to the real folder when files were taken from it."""
        exit_manifests = filter(None, map(self.exit_manifest, self.pod_records()))
        return os.path.exists(f"{self.folder}/{_SHARED}") or not all(each.is_private for each in exit_manifests)

    def is_cancelled(self, pod_record: PodRecord) -> bool:
        return os.path.exists(f"{self.folder}/{paths.cancellation(pod_record.submission)}")

    def must_send_outputs(self, pod_record: PodRecord) -> bool:
        """Tell whether the job archive must include outputs, because the pod cannot see what earlier pods wrote.

        Those are this job's pods, or those of the job that --from names.
        """
        earlier = [each for each in self.pod_records() if each.submission < pod_record.submission and each.has_started]
        if not earlier and self.job.parent:
            earlier = Mirror(f"{os.path.dirname(self.folder)}/{self.job.parent}").pod_records()
        return not pod_record.is_durable or bool(earlier and earlier[-1].volume != pod_record.volume)

    def exit_manifest(self, pod_record: PodRecord) -> ExitManifest | None:
        document = self._document(paths.exit_manifest(pod_record.submission, pod_record.shard))
        return files.known_fields(ExitManifest, document) if document else None

    def has_result(self, pod_record: PodRecord) -> bool:
        """Tell whether both the pod's exit manifest and its shard's result are in the mirror."""
        shard = shard_state.job_state(self.folder).shards[pod_record.shard]
        return bool(self.exit_manifest(pod_record) and shard.result)

    def unsent_changes(self, pod_record: PodRecord) -> list[Change]:
        """Return the changes that the pod's runner has not taken up, if it is at work."""
        if not os.path.exists(f"{self.folder}/{paths.change(1)}"):
            return []
        shard = shard_state.job_state(self.folder).shards[pod_record.shard]
        return changes.read(self.folder, shard.summary.changes) if shard.summary and not shard.result else []

    def missing_files(self, pod_record: PodRecord) -> dict[str, int]:
        """Return the size of each file that the pod kept and that is not here, by name."""
        manifest = self.exit_manifest(pod_record)
        kept = manifest.kept.items() if manifest else ()
        return {name: size for name, (size, modified) in kept if not self.holds(name, size, modified // 10**9)}

    def open_records(self) -> list[PodRecord]:
        """Return the records of the pods about which the service may have more to tell."""
        return [pod_record for pod_record in self.pod_records() if not pod_record.is_closed]

    def holds(self, name: str, size: int, modified: int) -> bool:
        """Tell whether the mirror has this file, at this size and at least this new.

        Times are compared to the second, which is all that an archive or a volume's listing keeps.
        """
        try:
            info = os.stat(f"{self.folder}/{name}")
        except OSError:
            return False
        return info.st_size == size and int(info.st_mtime) >= modified

    def path_for(self, name: str) -> str:
        """Return the local path for a file that a pod has sent, or refuse a name that does not belong here."""
        is_document = name.endswith(".closing") or name.startswith(paths.NOTIFY_ATTEMPTS)
        if name.split("/")[0] not in _MIRRORED and not is_document:
            raise GpuhopError(f"the pod of job {self.id} sent {name}, which has no place in a job folder")
        return destination(self.folder, name)

    def apply(self, chunk: log_stream.Chunk, pod_record: PodRecord) -> None:
        """Write a chunk of the log stream to its file. It is safe to apply a chunk twice."""
        path = self.path_for(chunk.path)
        if chunk.at == log_stream.WHOLE:
            mode = chunk.stamp[1] | 0o600 if chunk.stamp else 0o666
            files.write_atomically(path, chunk.data, sync=False, mode=mode)
            if chunk.stamp:
                os.utime(path, ns=(chunk.stamp[0], chunk.stamp[0]))
            return
        with open(path, "ab") as file:
            held = file.tell() + pod_record.skipped.get(chunk.path, 0)
            if chunk.at <= held:
                file.write(chunk.data[held - chunk.at :])
            elif chunk.path.endswith(".log"):  # A journal waits for the pod to repeat it whole.
                file.write(
                    f"\ngpuhop: {show_size(chunk.at - held)} are missing here: the pod's log was rotated\n".encode()
                )
                pod_record.skipped[chunk.path] = chunk.at - file.tell()
                file.write(chunk.data)

    def sizes_without_gaps(self, pod_record: PodRecord) -> dict[str, int]:
        """Delete the logs that have gaps, and return the sizes of the rest, for a fresh read of the real folder."""
        for name in pod_record.skipped:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self.folder}/{name}")
        pod_record.skipped = {}
        return log_stream.sizes(self.folder)

    def _document(self, name: str) -> Json | None:
        try:
            return files.read_json(f"{self.folder}/{name}")
        except FileNotFoundError:
            return None
