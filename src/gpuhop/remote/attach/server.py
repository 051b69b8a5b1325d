"""The attach server serves one node's attached clients.

It starts at the first connection, and lasts as long as the job.
"""

import contextlib
import hmac
import os
import shutil
import signal
import socket
import sys
import threading
import time
from typing import List, Optional

from ..jobdir import paths
from ..system import files, wire
from ..system.errors import GpuhopError, explain
from ..system.files import Json
from . import mux, services, sshd, terminals
from .address import AttachConfig
from .context import ExecContext
from .mux import Channel, Multiplexer, in_background

_POLL_SECONDS = 0.5


def main() -> None:
    """Run the attach server, with the `AttachConfig` on standard input."""
    _AttachServer(wire.read(sys.stdin.buffer)).serve()


class _AttachServer:
    """This accepts connections, and serves each channel in a thread of its own."""

    def __init__(self, config: AttachConfig) -> None:
        self._config = config
        self._context = ExecContext(config)
        self._services = services.Services(self._context, f"{config.folder}/{paths.STARTS}/{config.start}")
        self._multiplexers: List[Multiplexer] = []
        self._terminals: List[terminals.Terminal] = []
        self._lock = threading.Lock()
        self._is_closing = False
        self._unseen_output = b""  # The last output of a program that ended with no client attached.

    def serve(self) -> None:
        """Serve until the agent is gone, and record the clients' activity for --idle-stop."""
        for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2"):
            signal.signal(signal.Signals["SIG" + name], self._close)
        for fd, family in zip(self._config.fds, (socket.AF_UNIX, socket.AF_INET)):
            in_background(self._accept, socket.fromfd(fd, family, socket.SOCK_STREAM))
        parent, marker_file = os.getppid(), f"{self._config.folder}/{paths.last_attached(self._config.start)}"
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
            has_traffic = any(multiplexer.has_been_used for multiplexer in self._multiplexers)
            if has_traffic or any(terminal.has_printed for terminal in self._terminals):
                for multiplexer in self._multiplexers:
                    multiplexer.has_been_used = False
                for terminal in self._terminals:
                    terminal.has_printed = False
                with contextlib.suppress(OSError), open(marker_file, "w"):  # For --idle-stop.
                    pass
        self._close(0, None)

    def _close(self, number: int, frame: object) -> None:
        """Send BYE to every client, and exit. This is also the signal handler."""
        self._is_closing = True
        for multiplexer in self._multiplexers:
            multiplexer.post(0, mux.BYE)
        shutil.rmtree(self._context.private, ignore_errors=True)
        time.sleep(0.05 * len(self._multiplexers))
        os._exit(0)  # Which hangs up on every terminal.

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                in_background(self._serve_connection, listener.accept()[0])
            except OSError:
                time.sleep(_POLL_SECONDS)

    def _serve_connection(self, connection: socket.socket) -> None:
        """Serve one connection. On the TCP port, it must first send the token."""
        with contextlib.suppress(OSError), connection:
            reader, writer = connection.makefile("rb"), connection.makefile("wb")
            if connection.family != socket.AF_UNIX:
                token = (self._config.token or "").encode()
                if not hmac.compare_digest(reader.read(len(token)), token):
                    return
            connection.sendall(mux.HELLO + files.dumps({"network": mux.network()}))
            multiplexer = Multiplexer(reader, writer, lambda: connection.shutdown(socket.SHUT_RDWR))
            self._multiplexers.append(multiplexer)
            multiplexer.run(self._serve_request)
            self._multiplexers.remove(multiplexer)

    def _serve_request(self, channel: Channel, request: Json) -> None:
        """Serve the request with which a client has opened a channel."""
        context, wanted = self._context, request["wants"]
        if wanted == "program":
            if not self._reattach(channel, request):
                self._run(channel, request)
            return
        try:
            if wanted == "port":
                mux.splice(channel, self._services.connect(request["port"]))
            elif wanted == "service":
                channel.send_message(self._services.ensure(request["name"], request["argument"]))
            elif wanted == "user":
                channel.send_message({"user": sshd.user(context)})
            elif wanted == "sshd":
                channel.send_message({"exit": terminals.run_piped(context, sshd.command(context, request), channel)})
            else:
                raise GpuhopError("the job was submitted by an older gpuhop, which cannot do that")
        except GpuhopError as error:
            channel.send_message({"error": str(error)})
        except OSError as error:
            channel.send_message({"error": explain(error)})
        channel.close()

    def _reattach(self, channel: Channel, request: Json) -> bool:
        """Give a request for an interactive shell the newest abandoned terminal, and tell whether that was done."""
        with self._lock:
            abandoned = [terminal for terminal in self._terminals if terminal.is_abandoned]
            if request["argv"] or "size" not in request or not abandoned:
                return False
            abandoned[-1].attach(channel, request["size"])
            return True

    def _run(self, channel: Channel, request: Json) -> None:
        """Run a program for a client, and send its exit code. If it is the job's own shell, tell the agent too."""
        argv = request["argv"] or self._context.shell()
        last: Optional[Channel] = channel
        screen = b""
        try:
            if "size" in request:
                unseen, self._unseen_output = self._unseen_output, b""
                channel.send(mux.DATA, unseen)
                terminal = terminals.Terminal(self._context, argv, request)
                terminal.attach(channel, request["size"])
                self._terminals.append(terminal)
                code, last = terminal.run(), terminal.channel
                self._terminals.remove(terminal)
                screen = terminal.screen if terminal.is_abandoned else b""
            else:
                code = terminals.run_piped(self._context, argv, channel)
        except OSError as error:
            channel.send(mux.ERRORS, os.fsencode(f"gpuhop: cannot run {explain(error, argv[0])}\n"))
            code = 127 if isinstance(error, FileNotFoundError) else 126
        if self._is_closing or last is None:
            return
        is_interactive = "size" in request and not request["argv"]
        is_delivered = last.send_message({"exit": code})
        if screen:
            self._unseen_output = (
                screen + b"\r\ngpuhop: that ended with exit code %d, while nobody was there\r\n" % code
            )
        if request["ends_job"] and last is channel and (is_delivered or not is_interactive):
            self._append_to_log(screen)
            os.write(
                1, b"%d\n" % (0 if is_interactive else code)
            )  # A shell's code is only that of the last thing typed.
        last.close()

    def _append_to_log(self, screen: bytes) -> None:
        """Append a terminal's last output to the newest task log."""
        with contextlib.suppress(OSError, ValueError):
            logs = [entry.path for entry in os.scandir(f"{self._config.folder}/{paths.LOGS}")]
            task_logs = [path for path in logs if path.rpartition("/")[2].count(".") == 2]
            with open(max(task_logs, key=os.path.getmtime), "ab") as log:
                log.write(screen)
