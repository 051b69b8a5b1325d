"""Each device gets a private MPS daemon, so that a fault on one GPU spares the others."""

import os
import signal
import time
from typing import Dict, List, Optional, Sequence, Set

from ..stopping import shutdown
from ..system import processes
from ..system.backoff import wait_until
from ..system.commands import Completed, run_command
from ..system.errors import GpuhopError
from ..system.files import list_folder, read_bytes

CONTROL = "nvidia-cuda-mps-control"

_PIPE = "CUDA_MPS_PIPE_DIRECTORY"
_PARENT = "/tmp"  # Not TMPDIR: the socket's path must stay under 108 bytes.
_START_SECONDS = 30.0
_COMMAND_SECONDS = 10.0

# Waits for the runner and its tasks to close a pipe, however they end, and then stops the daemon.
_WATCHDOG = f'read -r _; echo quit | {_PIPE}="$1/pipe" {CONTROL}; rm -rf "$1"'


class Daemon:
    """This controls one MPS daemon, whose pipes and logs are in a folder of its own."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._watchdog: Optional[int] = None
        self.lifeline: List[int] = []  # Tasks inherit this, to keep the watchdog waiting.
        self.variables = {_PIPE: f"{folder}/pipe", "CUDA_MPS_LOG_DIRECTORY": f"{folder}/log"}

    @classmethod
    def start(cls, owner: str, uuids: Sequence[str]) -> "Daemon":
        """Start a daemon for these GPUs, and wait until it answers."""
        daemon = cls(f"{_PARENT}/{_prefix(owner)}{os.urandom(4).hex()}")
        os.mkdir(daemon._folder, 0o700)
        try:
            daemon._start(",".join(uuids))
        except BaseException:
            daemon.stop()
            raise
        return daemon

    @classmethod
    def left_by(cls, owner: str) -> List["Daemon"]:
        """Return the daemons whose folders a former start has left."""
        folders = [f"{_PARENT}/{name}" for name in list_folder(_PARENT) if name.startswith(_prefix(owner))]
        return [cls(folder) for folder in folders if _is_ours(folder)]

    def servers(self) -> Optional[List[str]]:
        """Return the process ids of the MPS servers, or None if the daemon does not answer.

        A server appears when the first client does.
        """
        completed = self._control("get_server_list")
        if completed.code or "Cannot find" in completed.output:
            return None
        return [word for word in completed.out.split() if word.isdigit()]

    def clients(self, servers: Sequence[str]) -> Set[int]:
        """Return the process ids of those servers' clients."""
        words = (word for server in servers for word in self._control(f"get_client_list {server}").out.split())
        return {int(word) for word in words if word.isdigit()}

    def detach_clients(self, pids: Set[int]) -> None:
        """End the MPS connections of these processes, which are about to be killed.

        A client that dies with work in flight can hang all the others.
        """
        for row in (line.split() for line in self._control("ps").out.splitlines()):
            if len(row) >= 3 and row[0].isdigit() and int(row[0]) in pids:
                self._control(f"terminate_client {row[2]} {row[0]}")

    def stop(self) -> None:
        import shutil

        if self._watchdog:
            processes.signal_all([-self._watchdog], signal.SIGKILL)
        self._control("quit")
        wait_until(lambda: not self._processes(), 2.0, 0.02)
        shutdown.end_all(shutdown.Target(self._processes), grace=2.0)
        shutil.rmtree(self._folder, ignore_errors=True)
        while self.lifeline:
            os.close(self.lifeline.pop())

    def _start(self, devices: str) -> None:
        import subprocess

        for folder in self.variables.values():
            os.mkdir(folder)
        # Clients name the same UUIDs: that is right under MPS, and still right if MPS cannot be reached.
        self.variables["CUDA_VISIBLE_DEVICES"] = devices
        null = subprocess.DEVNULL
        watched, lifeline = os.pipe()
        self.lifeline.append(lifeline)
        argv = ["sh", "-c", _WATCHDOG, "gpuhop-mps-watchdog", self._folder]
        self._watchdog = subprocess.Popen(argv, stdin=watched, stdout=null, stderr=null, start_new_session=True).pid
        os.close(watched)
        with open(f"{self._folder}/log/start.log", "wb") as log:
            starter = subprocess.Popen(
                [CONTROL, "-d"],
                env=self._environment(),
                stdin=null,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_SECONDS
        while not starter.poll() and time.monotonic() < deadline:
            if os.path.exists(f"{self._folder}/pipe/{CONTROL}.pid") and self.servers() is not None:
                return
            if starter.returncode == 0 and not self._processes():
                break
            time.sleep(0.02)
        logs = [read_bytes(f"{self._folder}/log/{name}") for name in list_folder(f"{self._folder}/log")]
        output = os.fsdecode(b"".join(logs)).strip()[-500:] or "it printed nothing"
        raise GpuhopError(f"the MPS daemon for {devices} did not start: {output}\nTry without --mps")

    def _processes(self) -> Set[int]:
        return processes.marked({_PIPE: self.variables[_PIPE]})

    def _environment(self) -> Dict[str, str]:
        return dict(os.environ, **self.variables)

    def _control(self, command: str) -> Completed:
        """Send the daemon a control command. A failure to run it comes back as exit code 1."""
        try:
            return run_command([CONTROL], _COMMAND_SECONDS, command + "\n", self._environment())
        except (GpuhopError, OSError) as error:
            return Completed(1, "", str(error))


def _prefix(owner: str) -> str:
    return f"gpuhop-mps-{owner}-"


def _is_ours(folder: str) -> bool:
    try:
        return os.lstat(folder).st_uid == os.getuid()
    except FileNotFoundError:
        return False
