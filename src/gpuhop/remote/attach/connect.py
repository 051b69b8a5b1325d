"""These endpoints find a running job's attach socket, and carry a client's stream to it over the last hop."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from typing import IO, Any, Callable, Iterator, List, NamedTuple, Optional

from .. import schedulers
from ..jobdir import paths, starts
from ..schedulers.base import Config
from ..system import files, login, sockets, wire
from ..system.errors import GpuhopError
from ..system.files import Json
from . import local_socket, mux
from .address import AttachAddress

_TIMEOUT_SECONDS = 60.0
_PR_SET_PDEATHSIG = 1


class _Stream(NamedTuple):
    """This is a two-way byte stream to the attach server."""

    read: Callable[[], bytes]
    write: Callable[[bytes], object]  # Writing b"" closes the stream.


class AttachPoint(NamedTuple):
    """An attach point is the address of one node of a start that runs."""

    start: str
    address: AttachAddress


class Attached(NamedTuple):
    """This is the answer to `connect`, after which the connection carries the frames of `mux.py`."""

    network: Optional[str]  # As `mux.network` gives it inside the job.


@wire.endpoint
def find(folder: str, node: int) -> Optional[AttachPoint]:
    """Return where a node of the job can be attached to. Of several shards, one on this machine comes first."""
    found = []
    for name in paths.newest_starts(starts.list_starts(folder)):
        document = starts.read_optional(f"{folder}/{paths.attach_address(name, node)}")
        if document and not starts.has_ended(folder, name):
            found.append(AttachPoint(name, files.known_fields(AttachAddress, document)))
    return max(found, key=lambda point: local_socket.is_here(point.address.socket), default=None)


@wire.endpoint
def connect(
    reader: IO[bytes],
    writer: IO[bytes],
    folder: str,
    address: AttachAddress,
    forwarder: Optional[List[str]],
    config: Config,
) -> None:
    """Connect to the attach server, answer with `Attached`, and then relay bytes in both directions.

    `forwarder` is a command that takes LOCAL:REMOTE, and `config` has the target's settings.
    """
    with contextlib.ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile())
        if forwarder:
            stream = stack.enter_context(_through_port(forwarder, address, errors))
        elif local_socket.is_here(address.socket):
            stream = stack.enter_context(_socket_stream(local_socket.connect(address.socket)))
        elif address.slurm_job:
            stream = stack.enter_context(_through_scheduler(folder, address, config, errors))
        else:
            raise GpuhopError(f"the job runs on {address.host}, and cannot be reached from {os.uname().nodename}")
        greeting = b""
        while greeting.count(b"\n") < 2:
            data = stream.read()
            if not data:
                raise GpuhopError(
                    f"cannot attach to the job: {_error_tail(errors) or 'its attach server does not answer'}"
                )
            greeting += data
        if not greeting.startswith(mux.HELLO):
            raise GpuhopError("the job was submitted by a newer gpuhop. Upgrade this one")
        header, _, rest = greeting[len(mux.HELLO) :].partition(b"\n")
        wire.write(writer, Attached(files.loads(header)["network"]))

        def copy_to_server() -> None:
            with contextlib.suppress(OSError, ValueError):
                for data in iter(lambda: reader.read1(mux.CHUNK_BYTES), b""):  # type: ignore[attr-defined]
                    stream.write(data)
            with contextlib.suppress(OSError, ValueError):
                stream.write(b"")

        mux.in_background(copy_to_server)
        with contextlib.suppress(OSError):
            writer.write(rest)
            for data in iter(stream.read, b""):
                writer.write(data)
                writer.flush()


@contextlib.contextmanager
def _socket_stream(connection: socket.socket) -> Iterator[_Stream]:
    """Wrap a connected socket, and close it at the end."""

    def write(data: bytes) -> None:
        if data:
            connection.sendall(data)
        else:
            connection.shutdown(socket.SHUT_RDWR)

    def read() -> bytes:
        try:
            return connection.recv(mux.CHUNK_BYTES)
        except ConnectionError:
            return b""

    with connection:
        yield _Stream(read, write)


@contextlib.contextmanager
def _through_scheduler(folder: str, address: AttachAddress, config: Config, errors: IO[bytes]) -> Iterator[_Stream]:
    """Run the job's own `runner.pyz knock` inside the allocation, and talk to that."""
    assert address.scheduler and address.slurm_job
    prefix, env = schedulers.load(address.scheduler, config).exec_command(address.slurm_job, address.slurm_node)
    relay = [os.path.realpath(sys.executable), "-I", "-S", f"{folder}/{paths.RUNNER}", "knock", address.socket]
    with _running([*prefix, *relay], env, subprocess.PIPE, errors) as process:
        requests, replies = process.stdin, process.stdout
        assert requests and replies

        def write(data: bytes) -> None:
            if data:
                requests.write(local_socket.to_line(data))
                requests.flush()
            else:
                process.terminate()

        yield _Stream(lambda: next(filter(None, map(local_socket.from_line, replies)), b""), write)


@contextlib.contextmanager
def _through_port(forwarder: List[str], address: AttachAddress, errors: IO[bytes]) -> Iterator[_Stream]:
    """Run the service's port forwarder, connect through it, and send the token."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = login.environment_for(forwarder[0])
    with _running([*forwarder, f"{port}:{address.port}"], env, errors, errors) as process:
        until = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            try:
                connection = socket.create_connection(("localhost", port))
                break
            except OSError:
                if process.poll() is not None or time.monotonic() > until:
                    raise GpuhopError(f"{forwarder[0]} forwards no port: {_error_tail(errors)}") from None
                time.sleep(0.1)
        if not sockets.is_ours(connection):
            connection.close()
            raise GpuhopError(f"another user's process took port {port} before {forwarder[0]} could. Try again")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall((address.token or "").encode())
        with _socket_stream(connection) as stream:
            yield stream


@contextlib.contextmanager
def _running(argv: List[str], env: Json, output: Any, errors: IO[bytes]) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a helper process for as long as the block lasts."""
    process = subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=output, stderr=errors, env=env, preexec_fn=_tie_to_parent
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def _tie_to_parent() -> None:
    """Put a child out of reach of the terminal's Ctrl-C and, on Linux, have it end with this process."""
    os.setsid()
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)


def _error_tail(errors: IO[bytes]) -> str:
    """Return the end of a helper's error output."""
    return os.fsdecode(os.pread(errors.fileno(), 65536, 0)).strip()[-1000:]
