"""This program runs a command in a Sandbox on this process's standard streams, as `kubectl exec` does in a pod.

python -m gpuhop.backends.modal.exec exec SANDBOX_ID COMMAND...
python -m gpuhop.backends.modal.exec end SANDBOX_ID
"""

import contextlib
import os
import select
import struct
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ...remote.jobdir.pod_spec import FIND_PYTHON, NO_PYTHON_EXIT
from ...remote.system.errors import GpuhopError
from . import sdk

ARGV = (sys.executable, "-P", "-m", "gpuhop.backends.modal.exec")
HEARTBEAT_FILE = "/tmp/gpuhop-heard"  # In the Sandbox. It is touched for as long as any client is connected.
_HEARTBEAT_SECONDS = 15.0
_DISCONNECT_SECONDS = 10.0
_HEARTBEAT, _END_OF_INPUT = 0, -1  # Sent in place of a frame's size.

# Modal keeps a command running when its client has gone. So the command runs under this relay, which closes its pipes,
# as sshd would, once the frames from this program stop.
_RELAY = f"""
import contextlib, os, select, struct, subprocess, sys, threading
child = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
def take(count):
    data = b""
    while len(data) < count:
        part = select.select([0], [], [], {6 * _HEARTBEAT_SECONDS})[0] and os.read(0, count - len(data))
        if not part: os._exit(1)
        data += part
    return data
def feed():
    while True:
        size, = struct.unpack("!i", take(4))
        data = take(size)
        with contextlib.suppress(OSError, ValueError):
            if size == {_HEARTBEAT}: open("{HEARTBEAT_FILE}", "w").close()
            elif size == {_END_OF_INPUT}: child.stdin.close()
            else: child.stdin.write(data); child.stdin.flush()
threading.Thread(target=feed, daemon=True).start()
for data in iter(lambda: os.read(child.stdout.fileno(), 1 << 20), b""):
    sys.stdout.buffer.write(data); sys.stdout.buffer.flush()
os._exit(child.wait() & 255)
"""


def main() -> NoReturn:
    action, sandbox_id, *command = sys.argv[1:]
    parent_pipe = _fork_to_survive_kill() if action == "exec" else None
    try:
        with sdk.calling() as modal:
            sandbox = modal.Sandbox.from_id(sandbox_id)
            if parent_pipe is None:
                sandbox.terminate(wait=True)
                os._exit(0)
            process = sandbox.exec("sh", "-c", FIND_PYTHON, "gpuhop", "-c", _RELAY, *command, text=False)
            code = _Session(process, parent_pipe).run()
        if code == NO_PYTHON_EXIT:
            raise GpuhopError("its image has no Python 3.6 or later")
    except GpuhopError as error:
        print(error, file=sys.stderr, flush=True)
        code = 1
    os._exit(code & 255)


def _fork_to_survive_kill() -> int:
    """Fork, and in the child return a pipe that closes when the parent has died.

    A transport disconnects with SIGKILL, so the child does the work, and the parent only waits for it.
    """
    parent_pipe, write_end = os.pipe()
    if child := os.fork():
        os.close(0)
        os.close(1)
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) & 255)
    os.close(write_end)
    return parent_pipe


class _Session:
    """A `_Session` copies this process's standard streams to and from the relay in the Sandbox."""

    def __init__(self, process: Any, parent_pipe: int) -> None:
        self._process = process
        self._parent_pipe = parent_pipe
        self._sending = threading.Lock()

    def run(self) -> int:
        """Copy the streams until the command's output ends, and return its exit code."""
        self._input = _background(self._pass_input)
        errors = _background(lambda: _copy(self._process.stderr, 2))
        _background(self._send_heartbeats)
        _background(self._await_kill)
        if not _copy(self._process.stdout, 1):
            self._hang_up()
        errors.join(1.0)  # What the command left running may hold it open.
        return int(self._process.poll() or 0)

    def _pass_input(self) -> None:
        while data := _read_ready():
            self._send(len(data), data)
        self._send(_END_OF_INPUT)

    def _send_heartbeats(self) -> None:
        while True:
            self._send(_HEARTBEAT)
            time.sleep(_HEARTBEAT_SECONDS)

    def _send(self, size: int, data: bytes = b"") -> None:
        with self._sending:
            self._process.stdin.write(struct.pack("!i", size) + data)
            self._process.stdin.drain()

    def _await_kill(self) -> None:
        """Wait for the parent process to die, and then disconnect."""
        os.read(self._parent_pipe, 1)
        self._input.join(1.0)
        self._hang_up()

    def _hang_up(self) -> NoReturn:
        """Close the relay's input, which ends it, and exit."""

        def tell_relay() -> None:
            with self._sending:
                self._process.stdin.write_eof()
                self._process.stdin.drain()

        _background(tell_relay).join(_DISCONNECT_SECONDS)
        os._exit(1)


def _read_ready() -> bytes:
    """Read all the standard input that has arrived, since each frame costs a round trip and a pipe holds little."""
    data = part = os.read(0, 1 << 20)
    timeout = 0.002 if len(data) >= 4096 else 0.0
    while part and len(data) < 1 << 20 and select.select([0], [], [], timeout)[0]:
        part = os.read(0, 1 << 20)
        data += part
    return data


def _copy(source: Any, descriptor: int) -> bool:
    """Copy a stream to a file descriptor. Return False if its reader has closed it."""
    for data in source:
        try:
            while data:
                data = data[os.write(descriptor, data) :]
        except BrokenPipeError:
            return False
    return True


def _background(work: Callable[[], object]) -> threading.Thread:
    """Run a function in a daemon thread, and ignore the SDK's errors."""

    def quietly() -> None:
        # The output then ends too: at once if the command has ended, or else when the relay misses its frames.
        with contextlib.suppress(GpuhopError, ValueError), sdk.calling():
            work()

    thread = threading.Thread(target=quietly, daemon=True)
    thread.start()
    return thread


if __name__ == "__main__":
    main()
