"""This is the agent's end of a worker: a process that stays on its slot, and makes one call after another."""

import contextlib
import socket
from typing import Callable, List, Mapping

from ...jobdir import calls
from ...system import files
from ...system.loop import Loop
from .log_pipe import WorkerLogPipe
from .process_group import ProcessGroup


class Worker:
    """This sends a worker the variables of each call, over its standard input, and reads its one-byte answers."""

    log_pipe: WorkerLogPipe  # These two are set once its process has started.
    group: ProcessGroup

    def __init__(
        self, loop: Loop, on_begun: Callable[["Worker"], None], on_ended: Callable[["Worker", int], None]
    ) -> None:
        self._loop = loop
        self._on_begun = on_begun
        self._on_ended = on_ended
        self._channel, self.its_input = socket.socketpair()
        self._is_connected = True
        self.calls_given = 1
        self.when_gone: List[Callable[[], None]] = []

    @property
    def can_take_a_call(self) -> bool:
        return self._is_connected and not self.group.is_being_stopped

    def started(self, group: ProcessGroup, log_pipe: WorkerLogPipe) -> None:
        self.group, self.log_pipe = group, log_pipe
        self.its_input.close()
        self._loop.on_readable(self._channel.fileno(), self._read)

    def send(self, variables: Mapping[str, str]) -> None:
        self.calls_given += 1
        with contextlib.suppress(ConnectionError):  # Its exit is about to be seen.
            self._channel.sendall(files.dumps(variables))

    def dismiss(self, grace: float) -> None:
        """Let an idle worker exit as a Python program does, and stop it if it has not within `grace` seconds."""
        self.disconnect()
        self._loop.after(grace, self._stop)

    def disconnect(self) -> None:
        if self._is_connected:
            self._is_connected = False
            self._loop.forget(self._channel.fileno())
            self._channel.close()
            self.its_input.close()

    def last_answers(self) -> bytes:
        """Return what a worker that has exited sent, and has not been read yet."""
        if self._is_connected:
            with contextlib.suppress(ConnectionError, BlockingIOError):
                return self._channel.recv(2, socket.MSG_DONTWAIT)
        return b""

    def has_gone(self) -> None:
        self.disconnect()
        self._loop.cancel(self._stop)
        for callback in self.when_gone:
            callback()

    def _stop(self) -> None:
        self.group.stop("interrupted")

    def _read(self) -> None:
        answers = b""
        with contextlib.suppress(ConnectionError):
            answers = self._channel.recv(2)
        if not answers:
            self.disconnect()
        for answer in answers:
            if answer == calls.BEGUN:
                self._on_begun(self)
            else:
                self._on_ended(self, answer)
