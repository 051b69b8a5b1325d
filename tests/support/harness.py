"""Drive the real command in a folder of its own."""

import contextlib
import fcntl
import json
import os
import pty
import select
import shlex
import signal
import struct
import subprocess
import sys
import termios
import textwrap
import time
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent
FAKES = Path(__file__).parent / "fakes/bin"


def until(condition, seconds=60):
    """The first true value of `condition()`. The limit only keeps a failure from hanging."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, "gave up waiting"
        # A condition that starts a process must leave the cores to what it waits for.
        pause = min(max(pause * 1.3, time.monotonic() - began), 1.0)
        time.sleep(pause)


def read_each_process(file):
    """Yield each pid with the content of /proc/PID/FILE. Path.glob would raise when a process ends meanwhile."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            yield int(name), Path("/proc", name, file).read_bytes()


def is_alive(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def advised_commands(hop):
    """The arguments of each gpuhop command that `why` advises for the latest job."""
    sentences = hop.json("why")["fix"].splitlines()
    return [shlex.split(each.partition(": gpuhop ")[2]) for each in sentences if ": gpuhop " in each]


def uuid(number):
    return f"GPU-{number}{'a' * 7}-1111-2222-3333-444444444444"


def card(number, **fields):
    plain = {"name": "NVIDIA A100-SXM4-80GB", "compute_mode": "Default", "pci.bus_id": f"0000FFF{number}:01:00.0"}
    plain.update(driver_version="570.86.15", compute_cap="8.0")
    return {"index": number, "uuid": uuid(number), **plain, **fields}


class Hop:
    def __init__(self, folder):
        self.command = BIN / "gpuhop"
        self.python_path = None  # Where its programs find gpuhop, if not in this environment.
        self.folder = folder
        self.cwd = folder / "project"
        self.home = folder / "home"
        self.config = folder / "config.toml"
        for name in ("project", "bin", "computing"):
            (folder / name).mkdir()
        self.env = {
            "PATH": f"{folder / 'bin'}:{BIN}:/usr/bin:/bin",
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "GPUHOP_HOME": str(self.home),
            "GPUHOP_CONFIG": str(self.config),
            "GPUHOP_CHECK_WIRE": "1",
            "GPUHOP_LOCK_DIR": str(folder / "locks"),
            "FAKE_GPUS": str(folder / "gpus.json"),
            "FAKE_MPS_LOG": str(folder / "mps.log"),
        }
        if python := os.environ.get("RUNNER_PYTHON"):
            self.config.write_text(f'[targets.local]\npython = "{python}"\n')
        for program in FAKES.iterdir():
            (folder / "bin" / program.name).symlink_to(program)
        self.gpus(0)

    def __call__(self, *args, code=0, env=None, text=True, cwd=None, **options):
        if "input" not in options:
            options["stdin"] = subprocess.DEVNULL
        done = subprocess.run(
            [self.command, *(arg if isinstance(arg, bytes) else str(arg) for arg in args)],
            cwd=cwd or self.cwd,
            env={**self.env, **(env or {})},
            capture_output=True,
            text=text,
            **options,
        )
        assert code is None or done.returncode == code, (done.returncode, done.stdout, done.stderr)
        assert "Traceback" not in str(done.stderr), done.stderr
        assert "gpuhop has a bug" not in str(done.stderr)
        return done

    def json(self, command, *args, **options):
        return json.loads(self(command, "--json", *args, **options).stdout)

    def refused(self, *args, **options):
        """The error of a call that must exit 2 and start nothing."""
        before = self.job_folders()
        done = self(*args, code=2, **options)
        assert done.stdout == ""
        assert self.job_folders() == before
        return done.stderr

    def popen(self, *args, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [self.command, *map(str, args)], cwd=self.cwd, env=self.env | (env or {}), **pipes | options
        )

    def start_python(self, text, env=None):
        """A program that has imported gpuhop."""
        find = f"import sys; sys.path.insert(1, {str(self.python_path)!r}); " if self.python_path else ""
        path = self.write(f"program{os.urandom(2).hex()}.py", f"{find}import gpuhop\n{textwrap.dedent(text)}")
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [sys.executable, path],
            cwd=self.cwd,
            env=self.env | (env or {}),
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **pipes,
        )

    def python(self, text, code=0):
        program = self.start_python(text)
        done = subprocess.CompletedProcess(text, code, *program.communicate())
        assert program.returncode == code, done.stderr
        return done

    def start(self, command, *args, **options):
        return self.json(command, "-d", *args, **options)["id"]

    def status(self, job=None):
        return self.json("status", *([job] if job else []))

    def tasks(self, job=None):
        return self.json("status", "--all", *([job] if job else []))["task_list"]

    def outputs(self, *job):
        """Each task's log, as lines, in task order."""
        lines = {}
        for line in self("logs", *job).stdout.splitlines():
            task, _, text = line.partition("] ")
            lines.setdefault(task, []).append(text)
        return list(lines.values())

    def target(self, name, **settings):
        """Make this the only target, and the default."""
        lines = [f"[targets.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in settings.items())]
        self.config.write_text("\n".join([*lines, "[defaults]", f'on = "{name}"', ""]))
        return self

    def job_folders(self):
        return sorted([*self.home.glob("jobs/*"), *self.home.glob("mirrors/jobs/*")])

    def write(self, name, content):
        path = self.cwd / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def lines(self, name):
        path = self.cwd / name
        return path.read_text().splitlines() if path.exists() else []

    def gpus(self, cards, **machine):
        cards = [card(number) for number in range(cards)] if isinstance(cards, int) else cards
        draft = self.folder / "gpus.draft"
        draft.write_text(json.dumps({"cards": cards, "computing": str(self.folder / "computing"), **machine}))
        draft.replace(self.folder / "gpus.json")
        # Most tests have no card, and a shell says so in a tenth of the time that Python takes to start.
        program = self.folder / "bin/nvidia-smi"
        if program.is_symlink():
            draft.symlink_to(FAKES / "nvidia-smi" if cards or machine else FAKES.parent / "nvidia-smi-without-cards")
            draft.replace(program)

    def kill_runner(self, job):
        pid = int(self.status(job)["native_id"])
        os.kill(pid, signal.SIGKILL)
        until(lambda: not is_alive(pid))

    def end_everything(self):
        """Only processes that this test started carry its home in their environment."""
        mark = f"GPUHOP_HOME={self.home}".encode()
        for pid, environment in read_each_process("environ"):
            if mark in environment.split(b"\0"):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)


class Terminal:
    """The command on a real pseudo-terminal."""

    def __init__(self, hop, *args):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 30, 120, 0, 0))
        self.process = hop.popen(
            *args,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=self._take_terminal,
        )
        os.close(slave)
        self.screen = ""

    @staticmethod
    def _take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell ignores it for what it runs in the background.

    def expect(self, text):
        def has_appeared():
            with contextlib.suppress(OSError):
                while select.select([self._master], [], [], 0)[0] and (data := os.read(self._master, 65536)):
                    self.screen += data.decode(errors="replace")
            assert text in self.screen or self.process.poll() is None or self._may_have_more(), self.screen
            return text in self.screen

        try:
            until(has_appeared)
        except AssertionError:
            pytest.fail(f"{text!r} did not appear in:\n{self.screen}")

    def _may_have_more(self):
        with contextlib.suppress(OSError):
            self.screen += os.read(self._master, 65536).decode(errors="replace")
            return True
        return False

    def type(self, text):
        os.write(self._master, text.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def finish(self):
        """Its exit code, once all is on the screen."""
        while self._may_have_more():
            if self.process.poll() is not None:
                break
        return self.process.wait()

    def hang_up(self):
        os.close(self._master)
