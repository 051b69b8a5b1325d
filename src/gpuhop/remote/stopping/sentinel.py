"""This module tells whether a signal that reached the runner was sent to every process of the job."""

import contextlib
import os
import select

from ..system.loop import Loop
from ..system.spawn import Launch, Spawner

_DELIVERY_SECONDS = 0.2


class Sentinel:
    """A sentinel is an idle child process that only such a signal ends. It also ends with the runner."""

    def __init__(self, loop: Loop) -> None:
        its_input, self._never_written = os.pipe()
        self._its_end, its_output = os.pipe()
        self._has_started = False
        with contextlib.suppress(OSError):
            launch = Launch(["sh", "-c", "read -r _"], {}, "/", 2, input_fd=its_input, output_fd=its_output)
            loop.on_exit(Spawner().start(launch), lambda code: None)
            self._has_started = True
        os.close(its_input)
        os.close(its_output)

    def was_terminated(self) -> bool:
        """Tell whether the sentinel has ended. This waits a moment, since the processes are signalled one by one."""
        ending = select.poll()
        ending.register(self._its_end, select.POLLIN)
        return self._has_started and bool(ending.poll(1000 * _DELIVERY_SECONDS))
