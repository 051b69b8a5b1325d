"""`LogStreamBackend` is the base of the backends that follow a pod through the log stream that it prints."""

import time
from typing import Any

from ...model.target import Target
from ...remote.system.errors import GpuhopError
from . import tail
from .backend import PodBackend, PodState
from .mirror import Mirror, PodRecord
from .tail import Tail

# How long to wait on a silent stream that will end by itself, and on one that will not.
_QUIET_SECONDS_IF_FINITE = 20.0
_QUIET_SECONDS_IF_ENDLESS = 1.0
_LONGEST_READ_SECONDS = 5.0  # For a stream that will not end by itself.
_REOPEN_SECONDS = 10.0


class LogStreamBackend(PodBackend):
    """A `LogStreamBackend` updates each mirror from the output of the job's pods."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._tails: dict[str, dict[str, Tail]] = {}
        self._closed_at: dict[str, float] = {}

    def _open_tail(self, pod: Any, follow: bool) -> tuple[Tail, bool]:
        """Return a reader of the pod's output from its beginning, and whether the stream will end by itself."""
        raise NotImplementedError

    def _read_log_streams(self, mirror: Mirror, pod_record: PodRecord, native: PodState, pods: dict[str, Any]) -> None:
        """Apply the new output of a shard's pods to the mirror. `pods` are those that have started, by name."""
        tails = self._tails.setdefault(pod_record.name, {})
        follows = self._is_following and native.state != "ended"
        for name, source in list(tails.items()):
            self._drain(mirror, pod_record, name, source, native)
            if source.is_exhausted or not follows:
                tails.pop(name).stop()
                if name not in self._closed_at:
                    self._schedule.reset()
                self._closed_at[name] = time.monotonic()
        for name in (name for name in pods if name not in tails):
            if not follows:
                self._read_once(mirror, pod_record, name, pods[name], native)
            elif time.monotonic() - self._closed_at.get(name, -_REOPEN_SECONDS) >= _REOPEN_SECONDS:
                tails[name], _ = self._open_tail(pods[name], follow=True)

    def _read_once(self, mirror: Mirror, pod_record: PodRecord, name: str, pod: Any, native: PodState) -> None:
        """Read a pod's output until it ends or goes silent, and then close the stream."""
        source, will_end = self._open_tail(pod, follow=False)
        until = time.monotonic() + _LONGEST_READ_SECONDS
        quiet_seconds = _QUIET_SECONDS_IF_FINITE if will_end else _QUIET_SECONDS_IF_ENDLESS
        while not source.is_exhausted and source.idle_seconds < quiet_seconds:
            if not will_end and time.monotonic() > until:
                break
            time.sleep(0.02)
            self._drain(mirror, pod_record, name, source, native)
        source.stop()

    def _drain(self, mirror: Mirror, pod_record: PodRecord, pod: str, source: Tail, native: PodState) -> None:
        """Apply the lines that have arrived to the mirror. A gap is filled through a connection if the pod runs."""

        def fill_gap() -> bool:
            try:
                if native.state == "running":
                    self.connections.to_pod(pod_record).catch_up(mirror, pod_record)
            except GpuhopError:
                return False
            return native.state == "running"

        tail.apply(mirror, pod_record, pod, source.lines(), fill_gap)
