"""This module keeps one shared connection through the system's `ssh`, with the user's own config."""

import contextlib
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextvars import ContextVar
from typing import IO

from ..remote.system.commands import run_command
from ..remote.system.errors import GpuhopError
from . import LoginFailed, Unreachable
from .rpc import Command

_IDLE_SECONDS = 1800
_OWN_IDLE_SECONDS = 10
# The first value of an option wins. These undo what a config meant for logins would do.
_NOT_A_LOGIN = (
    "RemoteCommand=none",
    "RequestTTY=no",
    "ClearAllForwardings=yes",
    "PermitLocalCommand=no",
    "ForwardX11=no",
)
_NETWORK_FAULT = re.compile(
    r"Could not resolve|Connection (refused|timed out|reset)|Operation timed out|No route to host|is unreachable"
    r"|kex_exchange_identification|banner exchange|connect failed|Broken pipe"
)
_DENIED = re.compile(r"Permission denied|Too many authentication|Host key|HOST IDENTIFICATION|Authentication failed")
# A jump host's ssh stays in our process group, and must outlive the Ctrl-C that cancels a job.
_IGNORING_CTRL_C = ("sh", "-c", 'trap "" INT; exec "$@"', "gpuhop")

# What a login gets beyond this process's environment. See `parallel.py`.
login_variables: ContextVar[dict[str, str] | None] = ContextVar("login_variables", default=None)


class _Login:
    """The targets on one host share this, so that they log in once when they are asked at the same time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.failure: Unreachable | None = None
        self.failed_at = 0.0


_logins: dict[tuple[str, ...], _Login] = {}


class Connection:
    """A `Connection` is a connector whose sessions share one SSH control master, so that the user logs in once."""

    def __init__(self, host: str, ssh_args: Sequence[str]) -> None:
        self.host = host
        self._ssh_args = [os.path.expanduser(argument) for argument in ssh_args]
        self._config: dict[str, str] = {}
        self._path_option: list[str] = []
        self._failure: LoginFailed | None = None
        self._is_shared = True  # Whether other commands use the same master.
        self._could_prompt = False
        self.may_prompt = True

    def session(self, errors: IO[bytes]) -> "subprocess.Popen[bytes]":
        self._ensure_open()
        return Command(self.host, self._ssh("ControlMaster=no", "BatchMode=yes")).session(errors)

    def may_try_again(self, errors: str) -> bool:
        """If the site allows only one session on a connection, and that is taken, log in again with a new one."""
        if "Session open refused by peer" not in errors or not self._is_shared:
            return False
        self._is_shared, self.may_prompt = False, self._could_prompt
        return True

    def _ensure_open(self) -> None:
        """Log in unless the master runs. After a LoginFailed, raise it again without trying."""
        if self._failure:
            raise self._failure
        if not self._config:
            self._read_config()
        # Only the first login may prompt: a later one could come when nobody is there to answer.
        may_prompt, self.may_prompt = self.may_prompt, False
        if not self._is_shared:
            self._path_option = [f"ControlPath={_socket_folder()}/{os.urandom(8).hex()}"]
            self._log_in(self._could_prompt and _can_prompt(), [f"ControlPersist={_OWN_IDLE_SECONDS}"])
            return
        self._could_prompt = self._could_prompt or may_prompt
        login, began = _logins.setdefault((self.host, *self._ssh_args), _Login()), time.monotonic()
        with login.lock:
            if login.failure and login.failed_at > began:
                raise login.failure
            try:
                if run_command(self._ssh(flags=["-O", "check"]), None).code:
                    self._log_in(may_prompt and _can_prompt(), [])
            except Unreachable as error:
                login.failure, login.failed_at = error, time.monotonic()
                raise

    def _read_config(self) -> None:
        """Read the host's options with `ssh -G`, and choose a control socket if the user has none."""
        try:
            done = run_command(self._ssh(flags=["-G"]), None)
        except FileNotFoundError:
            raise LoginFailed("ssh is not installed here. Install OpenSSH's client") from None
        if done.code:
            raise LoginFailed(f"ssh cannot use its config for {self.host}:\n{done.err.strip()}")
        self._config = dict(line.partition(" ")[::2] for line in done.out.splitlines())
        # A connection that the user shares already is used as it is: it may be past a second factor.
        if self._config.get("controlpath", "none") == "none":
            name = hashlib.sha256(os.fsencode(done.out)).hexdigest()[:16]
            self._path_option = [f"ControlPath={_socket_folder()}/{name}"]

    def _log_in(self, may_prompt: bool, more_options: list[str]) -> None:
        """Start the control master in the background."""
        options = ["ControlMaster=auto", *more_options]
        if not may_prompt:
            options.append("BatchMode=yes")
        unless_set = {
            "controlpersist": ("no", _IDLE_SECONDS),
            "serveraliveinterval": ("0", 15),
            "connecttimeout": ("none", 20),
        }
        options += [
            f"{key}={value}" for key, (unset, value) in unless_set.items() if self._config.get(key, unset) == unset
        ]
        # A file, since the connection and its jump hosts keep their standard error open.
        with tempfile.TemporaryFile() as errors:
            null = subprocess.DEVNULL
            process = subprocess.Popen(
                [*_IGNORING_CTRL_C, *self._ssh(*options, flags=["-f", "-N"])],
                stdin=null,
                stdout=null,
                stderr=errors,
                env={**os.environ, **(login_variables.get() or {})},
            )
            try:
                code = _wait_and_relay(process, errors, relay=may_prompt)
            except BaseException:
                process.terminate()
                raise
            if code:
                raise self._explain(os.fsdecode(os.pread(errors.fileno(), 65536, 0)).replace("\r", "").strip())

    def _explain(self, output: str) -> Unreachable:
        """Return the error, with advice, for a failed login. Remember it unless it is a network fault."""
        text = f"cannot log in to {self.host}. ssh says: {output[-1500:] or 'nothing'}"
        if _NETWORK_FAULT.search(output) and not _DENIED.search(output):
            return Unreachable(f"{text}\nCheck the name, the network and any VPN")
        by_hand = " ".join(["ssh", *self._ssh_args, self.host])
        if re.search(r"Host key|HOST IDENTIFICATION", output):
            advice = f"Run `{by_hand}` and check the host's key"
        elif self._needs_kerberos_ticket(output):
            advice = "Your Kerberos ticket is missing or has expired. Run `kinit`, then try again"
        elif re.search(r"keyboard-interactive|password", output):
            advice = "If it needs a password or a second factor, run `gpuhop target check` in a terminal first"
        else:
            advice = f"Check that `{by_hand}` works. A certificate may have expired"
        self._failure = LoginFailed(f"{text}\n{advice}")
        return self._failure

    def _needs_kerberos_ticket(self, output: str) -> bool:
        """Tell whether a login failed because a Kerberos ticket is missing or has expired."""
        if re.search(r"Ticket expired|Kerberos credentials|credentials? (has )?expired", output, re.IGNORECASE):
            return True
        if "gssapi" not in output:
            return False
        try:
            return run_command(["klist", "-s"], None).code != 0
        except FileNotFoundError:
            return self._config.get("gssapiauthentication") == "yes" or "publickey" not in output

    def _ssh(self, *options: str, flags: Sequence[str] = ()) -> list[str]:
        """Return the `ssh` command line for the host, with these -o options and flags."""
        ours = [argument for option in (*_NOT_A_LOGIN, *self._path_option, *options) for argument in ("-o", option)]
        return ["ssh", *flags, *ours, *self._ssh_args, "--", self.host]


def _wait_and_relay(process: "subprocess.Popen[bytes]", errors: IO[bytes], relay: bool) -> int:
    """Wait for `ssh`, and return its exit code. With `relay`, show its error output meanwhile.

    A login that takes a while may be telling the user what to do, such as which URL to visit.
    """
    shown = 0
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(1.0)
        if relay:
            shown += os.write(sys.stderr.fileno(), os.pread(errors.fileno(), 65536, shown))


def _can_prompt() -> bool:
    """Tell whether `ssh` could ask for a password, on a terminal or through SSH_ASKPASS."""
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        return bool(os.environ.get("SSH_ASKPASS"))
    return True


def _socket_folder() -> str:
    """Return the private folder for control sockets, and create it if need be."""
    folder = f"/tmp/gpuhop-{os.getuid()}"  # Not TMPDIR: a socket's path must be short.
    os.makedirs(folder, 0o700, exist_ok=True)
    info = os.lstat(folder)
    if info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise GpuhopError(f"{folder} must be a folder that only you can use. Remove it, or set ControlPath for ssh")
    return folder
