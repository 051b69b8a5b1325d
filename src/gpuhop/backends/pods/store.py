"""A `MirrorStore` reads the client's mirror of a job folder, and goes to the real one for what the mirror lacks."""

import contextlib
from typing import TYPE_CHECKING

from ...model.log import log
from ...model.status import Record
from ...remote.jobdir import paths
from ...remote.system.errors import GpuhopError
from ..store import JobStore
from .mirror import Mirror, PodRecord

if TYPE_CHECKING:
    from .backend import PodBackend


class MirrorStore(JobStore):
    """This store serves a job of a `PodBackend`. Its `path` is the mirror."""

    is_mirror = True

    def __init__(self, backend: "PodBackend", record: Record) -> None:
        super().__init__(backend.transport, record.folder)
        self._backend = backend
        self._record = record
        self._mirror = Mirror(record.folder)

    @property
    def real_path(self) -> str:
        return f"{self._backend.storage_root()}/jobs/{self._record.id}"

    def gather(self, globs: list[str] | None) -> list[str]:
        backend, mirror, missed = self._backend, self._mirror, []
        backend.reconcile([self._record])
        with mirror.lock(wait=True):
            newest = list({pod.shard: pod for pod in mirror.pod_records() if pod.has_started}.values())
            running = [pod for pod in newest if pod.state == "running" and not pod.is_closed]
            incomplete = [pod for pod in newest if globs or not mirror.exit_manifest(pod) or mirror.missing_files(pod)]
            durable = [pod for pod in incomplete if pod.is_durable]
            for pod in running:
                missed += backend.live_storage(pod).gather(mirror, globs)
            if durable and not running:
                missed += backend.storage(durable[-1]).gather(mirror, globs)
            for pod in (pod for pod in incomplete if pod.is_closed and not pod.is_durable):
                if globs:
                    log.info("the pod is gone, and with no volume only the files that the job kept outlast it")
                else:
                    missed += [name.removeprefix(f"{paths.CODE}/") for name in mirror.missing_files(pod)]
        return missed

    def live(self) -> JobStore | None:
        for pod in (pod for pod in self._mirror.pod_records() if pod.state == "running"):
            with contextlib.suppress(GpuhopError):
                return JobStore(self._backend.connections.to_pod(pod).transport, self.real_path)
        return None

    def is_private(self) -> bool:
        if not self._backend.shares_storage:
            return super().is_private()
        for pod in (pod for pod in self._mirror.pod_records() if pod.state == "running" and pod.is_durable):
            with contextlib.suppress(GpuhopError):  # Then nothing can be read from it either.
                self._backend.connections.to_pod(pod).record_if_shared(self._mirror)
        return not self._mirror.was_shared() and super().is_private()

    def has_unfetched_outputs(self) -> bool:
        for pod in {pod.shard: pod for pod in self._durable_pods()}.values():
            manifest = self._mirror.exit_manifest(pod)
            if manifest is None or manifest.has_more or self._mirror.missing_files(pod):
                return True
        return super().has_unfetched_outputs()

    def remove(self, job_id: str, newest: int | None = None) -> None:
        for pod in self._mirror.pod_records():
            self._backend.forget(pod)
        if durable := self._durable_pods():
            self._backend.storage(durable[-1]).remove(self._mirror)
        super().remove(job_id, newest)

    def _durable_pods(self) -> list[PodRecord]:
        """Return the pods that may have written to storage that lasts."""
        return [pod for pod in self._mirror.pod_records() if pod.is_durable and pod.has_started]
