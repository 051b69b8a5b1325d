"""This module connects the client to the attach server of a running job."""

import os
import time

from ...jobs.handle import JobHandle
from ...model.status import Status
from ...remote.attach import connect, mux
from ...remote.attach.mux import Multiplexer
from ...remote.system import files, wire
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport import Unreachable

_LATE_FILE_SECONDS = 75.0


class AttachConnection:
    """An `AttachConnection` carries channels to one node of a job. It can be opened again after it drops."""

    def __init__(self, handle: JobHandle, node: int = 0) -> None:
        self.handle = handle
        self.multiplexer: Multiplexer | None = None
        self.shares_our_ports = False
        self.error_output = ""
        self._node = node
        self._expected_since: float | None = None

    @property
    def is_open(self) -> bool:
        return self.multiplexer is not None and not self.multiplexer.is_down.is_set()

    def try_to_open(self, status: Status) -> bool:
        """Connect if need be, and tell whether the connection is open. It is not while the job is not ready."""
        if self.is_open:
            return True
        if status.state != "running" or status.stage or not status.tasks.running:
            self._expected_since = None
            return False
        record, live = self.handle.record, self.handle.store.live()
        point = live.call(connect.find, self._node) if live else None
        if not (live and point):
            self._expected_since = self._expected_since or time.monotonic()
            if time.monotonic() - self._expected_since > _LATE_FILE_SECONDS:
                raise GpuhopError(
                    f"job {record.id} runs, but cannot be attached to. An older gpuhop may have submitted it"
                )
            return False
        stream = live.transport.stream(
            connect.connect,
            live.path,
            point.address,
            live.port_forwarder(point.start),
            self.handle.record.target.settings,
        )
        try:
            reply = wire.read(stream.reader)
        except (EOFError, OSError, ValueError):
            raise Unreachable(f"the connection to job {record.id} ended: {stream.close()}") from None
        if isinstance(reply, wire.Failure):
            stream.close()
            raise reply.as_error()

        def hang_up() -> None:
            self.error_output = stream.close()

        self.shares_our_ports = reply.network == mux.network()
        self.multiplexer = Multiplexer(stream.reader, stream.writer, hang_up)
        mux.in_background(self.multiplexer.run)
        return True

    def open(self, request: Json) -> mux.Channel:
        """Open a channel for this request. The connection must have been opened."""
        assert self.multiplexer
        return self.multiplexer.open(request)

    def ask(self, request: Json) -> Json:
        """Send a request, and return the one message that answers it. Raise if that is an error."""
        kind, data = self.open(request).receive()
        if kind != mux.MESSAGE:
            raise Unreachable(f"the connection to job {self.handle.record.id} ended")
        answer: Json = files.loads(data)
        if "error" in answer:
            raise GpuhopError(answer["error"])
        return answer

    def close(self) -> None:
        if self.multiplexer:
            self.multiplexer.close()

    def check_node(self, status: Status) -> None:
        """Refuse a node number that the job does not have, or that cannot be attached to."""
        if self._node and self.handle.backend.kind.runs_pods:
            raise GpuhopError(f"on {status.record.target.name} you can attach only to a job's first pod")
        is_of_allocation = status.record.kind == "sweep" and "SLURM_JOB_ID" in os.environ
        if self._node and self._node >= (self.handle.settings(status).nodes or 1) and not is_of_allocation:
            raise GpuhopError(f"job {status.record.id} has no node {self._node}. They are counted from 0")
