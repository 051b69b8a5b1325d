"""Carries a call from the `runai` executable to the test's process, and the answer back."""

import contextlib
import json
import os
import secrets
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from servers.layout import write

EXECUTABLE = """\
#!/usr/bin/python3 -IS
import json, os, socket, sys

server = socket.socket(socket.AF_UNIX)
server.connect({address!r})
server.sendall(json.dumps([sys.argv[1:], os.getuid(), os.getgid()]).encode() + b"\\n")
for line in server.makefile():
    kind, content = json.loads(line)
    if kind == "exit":
        sys.exit(content)
    getattr(sys, kind).buffer.write(content.encode("latin-1"))
    getattr(sys, kind).flush()
sys.exit("the runai fake has gone")
"""


class Call:
    """One run of the executable."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        with connection.makefile() as request:
            self.argv, self.uid, self.gid = json.loads(request.readline())
        self.mute_stdout = False

    def say(self, text: str, stream: str = "stdout") -> None:
        self._write(stream, f"{text}\n".encode(errors="surrogateescape"))

    def pass_on(self, argv: list[object]) -> str | None:
        """Streams a command's output until it or the caller ends. Returns its complaint if it fails."""
        pipe = subprocess.PIPE
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env={}) as process:
            try:
                while self._connection not in select.select([process.stdout, self._connection], [], [])[0]:
                    if not (chunk := os.read(process.stdout.fileno(), 65536)):
                        complaint = process.stderr.read().decode().strip()
                        return complaint if process.wait() else None
                    self._write("stdout", chunk)
            finally:
                process.kill()
        return None

    def exit(self, code: int) -> None:
        self._send("exit", code)

    def _write(self, stream: str, content: bytes) -> None:
        if not (self.mute_stdout and stream == "stdout"):
            self._send(stream, content.decode("latin-1"))

    def _send(self, kind: str, content: object) -> None:
        with contextlib.suppress(ConnectionError):  # What a killed caller asked for still happens.
            self._connection.sendall(json.dumps([kind, content]).encode() + b"\n")


@contextlib.contextmanager
def serve(executable: Path, sockets: Path, user: str, answer: Callable[[Call], int]) -> Iterator[None]:
    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            if not self.request.recv(1, socket.MSG_PEEK):
                return
            call = Call(self.request)
            try:
                call.exit(answer(call))
            except Exception:
                call.say(f"the runai fake broke:\n{traceback.format_exc()}", "stderr")
                call.exit(70)

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads = True
        request_queue_size = 128

    address = sockets / secrets.token_hex(4)
    with Server(str(address), Handler) as server:
        address.chmod(0o600)  # A job can mount any folder of this machine, so only the one user may submit.
        shutil.chown(address, user)
        write(executable, EXECUTABLE.format(address=str(address)), 0o755)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
            address.unlink()
