"""These classes reach the real folder of a mirrored job through a connection to a pod."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from ...remote.jobdir import changes, file_access, outputs, paths, snapshots, submissions
from ...remote.pod import archive, heartbeat, log_stream
from ...remote.system import files
from ...remote.system.errors import GpuhopError
from ...transport import Unreachable
from ...transport.rpc import Connector, ShellTransport
from ...transport.transfer import Download, Upload, download_all
from .mirror import Mirror, PodRecord

_HEARTBEAT_SECONDS = 15.0
_FRESH_SECONDS = 45.0  # A pod that only serves the client ends itself after twice this long without a call.


class NotSaved(GpuhopError):
    """A connection to a pod was closed, and what the pod wrote may not have reached the storage."""


class Storage(Protocol):
    """A `Storage` gives access to the real folder of a mirrored job."""

    def catch_up(self, mirror: Mirror, pod_record: PodRecord) -> None:
        """Bring the mirror's logs and journals up to date."""

    def gather(self, mirror: Mirror, globs: list[str] | None) -> list[str]:
        """Copy outputs into the mirror, and return the names of those that could not be copied."""

    def remove(self, mirror: Mirror) -> None: ...


class PodConnection:
    """A `PodConnection` calls endpoints in one pod. `on_close` is called when it is closed."""

    def __init__(self, connector: Connector, name: str, root: str, on_close: Callable[[], None] = lambda: None) -> None:
        self.name = name
        self.on_close = on_close
        self.transport = ShellTransport(connector, root)
        self._connector = connector
        self._root = root
        self._used_at = time.monotonic()

    @property
    def is_stale(self) -> bool:
        """Tell whether the last heartbeat is so old that a storage pod may soon end itself."""
        return time.monotonic() - self._used_at > _FRESH_SECONDS

    def phase(self) -> str:
        """Send the pod a heartbeat, and return its phase: waiting, running or ending."""
        self._used_at = time.monotonic()
        return self.transport.call(heartbeat.beat, self.name)

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[ShellTransport]:
        """Yield the transport, and send heartbeats in the background until the block ends.

        Then close the connection.
        """
        is_over, own = threading.Event(), ShellTransport(self._connector, self._root)

        def beat() -> None:
            while not is_over.wait(_HEARTBEAT_SECONDS):
                with contextlib.suppress(GpuhopError):
                    own.call(heartbeat.beat, self.name)
            own.hang_up()

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield self.transport
        finally:
            is_over.set()
            self.close()

    def catch_up(self, mirror: Mirror, pod_record: PodRecord, from_start: bool = True) -> None:
        """Bring the mirror's logs and journals up to date. Unless `from_start`, go on from this session's last call."""
        known = mirror.sizes_without_gaps(pod_record) if from_start else None
        folder, number, shard = self._folder(mirror), pod_record.submission, pod_record.shard
        try:
            for chunk in self.transport.iterate(log_stream.changes, folder, number, shard, known):
                if chunk is None:
                    self.catch_up(mirror, pod_record)
                else:
                    mirror.apply(chunk, pod_record)
        except BaseException:
            self.transport.hang_up()  # The other side counts those chunks as delivered.
            raise

    def gather(self, mirror: Mirror, globs: list[str] | None) -> list[str]:
        self.record_if_shared(mirror)
        found = self.transport.call(outputs.kept, self._folder(mirror), globs)
        downloads = [Download(name, mirror.path_for(name), entry) for name, entry in found.items()]
        return download_all(self.transport, [download for download in downloads if not download.is_up_to_date()])

    def record_if_shared(self, mirror: Mirror) -> None:
        """Record in the mirror if others can write to the real folder of a `map`, whose results are pickles."""
        if mirror.job.tasks.get("is_map") and not self.transport.call(file_access.is_private, self._folder(mirror)):
            mirror.mark_shared()

    def remove(self, mirror: Mirror) -> None:
        self.transport.call(file_access.remove_job, self._folder(mirror), mirror.id)
        # The code of a job that an earlier release has queued is not named on the storage yet.
        needed = {digest for other in mirror.others() if other.is_waiting() for digest in archive.digests(other.folder)}
        self.transport.call(snapshots.prune, self._folder(mirror), sorted(needed))

    def send_archive(self, mirror: Mirror, path: str, with_outputs: bool) -> None:
        """Upload the job archive to `path` while it is packed, since a pod gives up after a long silence."""
        manifest = file_access.read(f"{mirror.folder}/{paths.MANIFEST}", 0, -1)
        already_there = self.transport.call(archive.stored_digests, self._folder(mirror), manifest) if manifest else []
        upload = Upload(self.transport, mirror.id, mode=0o600)
        with upload.open(path) as file:
            archive.pack(mirror.folder, file, with_outputs, already_there, level=1)
        upload.flush()

    def send(self, path: str, data: bytes) -> None:
        """Write `data` to a private file in the pod."""
        upload = Upload(self.transport, self.name, mode=0o600)
        with upload.open(path) as file:
            file.write(data)
        upload.flush()

    def cancel(self, mirror: Mirror, pod_record: PodRecord) -> None:
        self.transport.call(submissions.mark_cancelled, self._folder(mirror), pod_record.submission)

    def send_changes(self, mirror: Mirror, unsent: list[changes.Change]) -> None:
        """Copy those changes to the real folder."""
        for change in unsent:
            rows = files.read_bytes(f"{mirror.folder}/{paths.change(change.number)}").partition(b"\n")[2]
            self.transport.call(changes.write, self._folder(mirror), change, rows)

    def release(self) -> None:
        """Tell a pod that waits for its files to be collected that it may end."""
        with contextlib.suppress(Unreachable):  # It may exit before it has answered.
            self.transport.call(heartbeat.release, self.name)

    def close(self) -> None:
        self.transport.hang_up()
        try:
            self.on_close()
        except NotSaved:
            raise
        except GpuhopError:  # It ends by itself.
            pass

    def _folder(self, mirror: Mirror) -> str:
        return f"{self._root}/jobs/{mirror.id}"


class PodConnections:
    """This keeps a backend's connections open: one to each job's pod, and one to a storage pod for each volume."""

    def __init__(
        self, connect: Callable[[PodRecord], PodConnection], start_storage_pod: Callable[[PodRecord], PodConnection]
    ) -> None:
        self._connect = connect
        self._start_storage_pod = start_storage_pod
        self._to_pods: dict[str, PodConnection] = {}
        self._to_storage: dict[str | None, PodConnection] = {}
        atexit.register(self._close_all)

    def to_pod(self, pod_record: PodRecord) -> PodConnection:
        """Return a connection that has just answered."""
        if pod_record.name not in self._to_pods:
            self._to_pods[pod_record.name] = self._connect(pod_record)
        try:
            self._to_pods[pod_record.name].phase()
        except GpuhopError:
            del self._to_pods[pod_record.name]
            raise
        return self._to_pods[pod_record.name]

    def to_storage(self, pod_record: PodRecord) -> PodConnection:
        """Return a connection to a storage pod that has the job's volume, and start one if need be."""
        self.close_stale_storage()
        if pod_record.volume not in self._to_storage:
            self._to_storage[pod_record.volume] = self._start_storage_pod(pod_record)
        self._to_storage[pod_record.volume].phase()
        return self._to_storage[pod_record.volume]

    def add(self, connection: PodConnection) -> None:
        self._to_pods[connection.name] = connection

    def close_pod(self, pod_record: PodRecord) -> None:
        if connection := self._to_pods.pop(pod_record.name, None):
            connection.close()

    def close_storage(self, volume: str | None) -> None:
        self._to_storage.pop(volume).close()

    def close_stale_storage(self) -> None:
        for volume in [volume for volume, connection in self._to_storage.items() if connection.is_stale]:
            self.close_storage(volume)

    def _close_all(self) -> None:
        for connection in [*self._to_pods.values(), *self._to_storage.values()]:
            connection.close()
