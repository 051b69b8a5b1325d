"""Runs one command under tini, in namespaces of its own. When it ends, so does everything it started."""

import contextlib
import os
import selectors
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import Future
from pathlib import Path

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Machine:
    """Starts at once. `on_output(descriptor, data)` is called from another thread."""

    def __init__(self, parent, argv, *, hostname, disk, env, on_output, workdir="/", network=None, stdin=False):
        parent.mkdir(parents=True, exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix=f"{hostname}-", dir=parent))
        env = {"PATH": PATH, "HOME": "/root", "HOSTNAME": hostname} | env
        variables = [f"{name}={value}" for name, value in env.items()]
        script = [
            "exec 2>&3 3>&-",
            "umask 022",
            f"hostname {hostname}",
            *disk.boot_lines(self._folder, hostname),
            f"mkdir -p {shlex.quote(workdir)}",
            f"cd {shlex.quote(workdir)}",
            "exec " + shlex.join(["env", "--default-signal", "-i", "--", *variables, "/usr/bin/tini", "--", *argv]),
        ]
        (self._folder / "boot.sh").write_text("\n".join(script) + "\n")
        command = [
            # Set apart, because unshare complains and exits with 1 when its child is killed.
            *["sh", "-c", 'exec "$@" 3>&2 2>"$0"', self._folder / "complaints"],
            *(["nsenter", f"--net={network.path}"] if network else []),
            *["setpriv", "--pdeathsig", "KILL"],
            *["unshare", "--pid", "--mount", "--uts", "--ipc", "--kill-child"],
            *["sh", "-e", self._folder / "boot.sh"],
        ]
        self._on_output, self._network = on_output, network
        self._was_killed = False
        started = Future()
        self._thread = threading.Thread(target=self._run, args=(command, stdin, started), daemon=True)
        self._thread.start()
        self._process = started.result()
        self.stdin = self._process.stdin

    @property
    def root(self):
        """The running machine's disk, as seen from outside."""
        return Path(f"/proc/{self._init()}/root")

    def wait(self, seconds=None):
        """The exit code once all output is delivered, or None if it still runs."""
        self._thread.join(seconds)
        if self._thread.is_alive():
            return None
        return 128 + signal.SIGKILL if self._was_killed else self._process.returncode

    def signal(self, number):
        """Signals the command, through tini."""
        if init := self._init():
            with contextlib.suppress(ProcessLookupError):
                os.kill(init, number)

    def kill(self):
        deadline = time.monotonic() + 60
        while self.wait(0) is None:
            assert time.monotonic() < deadline, f"process {self._process.pid} did not end"
            self._was_killed = True
            self.signal(signal.SIGKILL)
            self.wait(0.02)

    def _init(self):
        pid = self._process.pid
        with contextlib.suppress(OSError, ValueError):
            if self._process.returncode is None:
                return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        return None

    def _run(self, command, stdin, started):
        # The parent-death signal follows the thread that forked, so this one both starts and outlives the process.
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE if stdin else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                env={"PATH": "/usr/sbin:/usr/bin"},
                start_new_session=True,
            )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(process)
        with process, selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ, 1)
            selector.register(process.stderr, selectors.EVENT_READ, 2)
            while selector.get_map():
                for key, _ in selector.select():
                    if data := os.read(key.fd, 65536):
                        self._on_output(key.data, data)
                    else:
                        selector.unregister(key.fileobj)
        if not self._was_killed and (complaints := (self._folder / "complaints").read_bytes()):
            self._on_output(2, complaints)
        shutil.rmtree(self._folder, ignore_errors=True)
