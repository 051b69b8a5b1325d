"""This module shows the user the prompts of several `ssh` commands that log in at once, one at a time."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import sys
import tempfile

from ..config.paths import home

# What ssh runs in place of opening the terminal. The answer travels only on the socket.
_PROGRAM = """
import os, socket, sys
line = socket.socket(socket.AF_UNIX)
line.connect(sys.argv[1])
words = [os.environ.get("SSH_ASKPASS_PROMPT", ""), os.environ["GPUHOP_ASKER"], sys.argv[-1]]
line.sendall(os.fsencode("\\0".join(words)))
line.shutdown(socket.SHUT_WR)
answer = line.makefile("rb").read()
sys.stdout.buffer.write(answer)
sys.exit(not answer)
"""


def has_terminal() -> bool:
    """Tell whether there is a terminal that this command may read, which it may not in the background."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class Askpass:
    """An `Askpass` provides an SSH_ASKPASS program that passes each prompt to this process over a Unix socket."""

    def __init__(self) -> None:
        os.makedirs(home(), exist_ok=True)
        # A socket's path must be short, and /tmp may forbid programs.
        self._folders = [tempfile.mkdtemp(prefix="gpuhop-askpass-", dir=parent) for parent in ("/tmp", home())]
        address, self._program = f"{self._folders[0]}/socket", f"{self._folders[1]}/askpass"
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(address)
        self.listener.listen()
        with open(self._program, "w") as file:
            file.write(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-S", "-c", _PROGRAM, address])} "$@"\n')
        os.chmod(self._program, 0o700)

    def variables(self, target_name: str) -> dict[str, str]:
        """Return the environment that makes ssh use this program. `target_name` labels its prompts."""
        display = os.environ.get("DISPLAY") or "none"  # Before 8.4, ssh asks a program only where this is set.
        return {
            "SSH_ASKPASS": self._program,
            "SSH_ASKPASS_REQUIRE": "force",
            "DISPLAY": display,
            "GPUHOP_ASKER": target_name,
        }

    def answer_one(self) -> None:
        """Accept one prompt, show it on the terminal, and send back the user's answer."""
        with (
            contextlib.suppress(OSError, EOFError, ValueError),
            self.listener.accept()[0] as connection,
            connection.makefile("rb") as request,
            open("/dev/tty", "r+b", buffering=0) as terminal,
        ):
            hint, target_name, question = request.read().decode(errors="replace").split("\0")
            prompt = f"[{target_name}] " + "".join(char for char in question if char.isprintable() or char == "\n")
            if hint == "none":  # It needs no answer, as when a security key wants a touch.
                terminal.write(f"{prompt}\n".encode())
            elif hint == "confirm" or "yes/no" in question or "type 'yes'" in question:
                terminal.write(prompt.encode())
                connection.sendall(terminal.readline())
            else:
                connection.sendall(os.fsencode(getpass.getpass(prompt)) + b"\n")

    def close(self) -> None:
        self.listener.close()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
