"""A coordinator and an agent in another process exchange messages as marked JSON lines over two pipes.

`srun` and container runtimes write their own lines in between. Those go to standard error.
"""

import os
from typing import Any, Callable, Dict, List, NamedTuple, Tuple

from . import wire
from .loop import Loop
from .spawn import Launch, Spawner

_PIECE_BYTES = 700  # srun keeps a line whole up to 1,024 bytes.


class Link:
    """A link is one end of such a pair of pipes. It calls `receive` for each message, and `closed` once at the end."""

    def __init__(
        self, loop: Loop, reader: int, writer: int, receive: Callable[[Any], None], closed: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._reader = reader
        self._writer = writer
        self._receive = receive
        self._closed = closed
        self._incoming = b""
        self._outgoing = b""
        self._is_waiting_to_write = False
        self.is_open = True
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        loop.on_readable(reader, self._read)

    def send(self, message: object) -> None:
        if self.is_open:
            self._outgoing += self._encode(message)
            self._loop.after(0, self._write)  # With the rest of this turn's, so that srun wakes once.

    def close(self) -> None:
        """Handle the messages that have arrived, and close the pipes."""
        while self.is_open and self._read():
            pass
        self._close_pipes()

    def _close_pipes(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.cancel(self._write)
            for fd in (self._reader, self._writer):
                self._loop.forget(fd)
                os.close(fd)
            self._closed()

    def _read(self) -> bool:
        """Read from the pipe and handle each whole line. Tell whether more may be ready."""
        try:
            data = os.read(self._reader, 1 << 16)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self._close_pipes()
            return False
        *lines, self._incoming = (self._incoming + data).split(b"\n")
        for line in lines:
            other_output, mark, message = line.partition(wire.MARK)
            if other_output:
                os.write(2, other_output + b"\n")
            if mark:
                self._decode(message)
        return True

    def _encode(self, message: Any) -> bytes:
        return wire.to_line(message)

    def _decode(self, line: bytes) -> None:
        self._receive(wire.from_line(line))

    def _write(self) -> None:
        try:
            self._outgoing = self._outgoing[os.write(self._writer, self._outgoing) :]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._outgoing = b""
        if self._outgoing and not self._is_waiting_to_write:
            self._loop.on_writable(self._writer, self._write)
        elif self._is_waiting_to_write and not self._outgoing:
            self._loop.forget(self._writer)
        self._is_waiting_to_write = bool(self._outgoing)


def start_linked(loop: Loop, launch: Launch, receive: Callable[[Any], None]) -> Tuple[int, Link]:
    """Start a program, and return its PID and a link to its standard input and output."""
    its_input, writer = os.pipe()
    reader, its_output = os.pipe()
    pid = Spawner().start(launch._replace(input_fd=its_input, output_fd=its_output))
    os.close(its_input)
    os.close(its_output)
    return pid, Link(loop, reader, writer, receive, lambda: None)


class NodeExited(NamedTuple):
    """On a `SharedLink`, this says that a node's program has exited."""

    code: int


class SharedLink(Link):
    """This link runs through a launcher, which copies its input to every node and merges their output by lines.

    Each message is a pair of a node's name and a value. It travels in pieces, since `srun` splits longer lines.
    """

    def __init__(
        self, loop: Loop, reader: int, writer: int, receive: Callable[[Any], None], closed: Callable[[], None]
    ) -> None:
        super().__init__(loop, reader, writer, receive, closed)
        self._pieces: Dict[bytes, bytes] = {}

    def _encode(self, message: Any) -> bytes:
        node, value = message
        data = wire.to_line(value)[len(wire.MARK) : -1]
        head = wire.MARK + os.fsencode(node)
        lines = [b" ".join([head, b"piece", data[at : at + _PIECE_BYTES]]) for at in range(0, len(data), _PIECE_BYTES)]
        return b"\n".join([*lines, head + b" end \n"])

    def _decode(self, line: bytes) -> None:
        node, _, rest = line.partition(b" ")
        kind, _, data = rest.partition(b" ")
        if kind == b"piece":
            self._pieces[node] = self._pieces.get(node, b"") + data
        elif kind == b"end":
            self._receive((os.fsdecode(node), wire.from_line(self._pieces.pop(node))))
        elif kind == b"exit":
            self._receive((os.fsdecode(node), NodeExited(int(data))))


def on_shared_link(node_variable: str, shell: List[str]) -> List[str]:
    """Return what goes before a node's command on a `SharedLink`.

    It adds the node's name, from that variable, as the last argument, and reports the command's exit. It exits with 0
    itself, so that the launcher can tell a node on which not even this could be started.
    """
    # The step on a node ends with this shell, so it must outlast a signal. Slurm may signal only the shell.
    script = f"""
exec 3<&0
"$@" "${node_variable}" <&3 3<&- &
child=$!
trap 'kill -TERM $child 2>/dev/null' TERM INT HUP
trap : USR1 USR2
while wait $child; code=$?; kill -0 $child 2>/dev/null; do :; done
printf '\\n{wire.MARK.decode()}%s exit %s\\n' "${node_variable}" $code
"""
    return [*shell, "-c", script, "gpuhop"]
