"""These functions run an sshd for one connection, on standard input and output. It listens on no port."""

import contextlib
import os
import pwd
import shlex
import signal
import sys
from typing import List

from ..system import files
from ..system.commands import which
from ..system.errors import GpuhopError
from ..system.files import Json
from .context import ExecContext

_SFTP_FOLDERS = "/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec/ssh:/usr/libexec"


def user(context: ExecContext) -> str:
    """Return the user name to log in with, or refuse a job in which sshd cannot work."""
    _program(context)
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        raise GpuhopError(
            f"--ssh needs a user with the id {os.getuid()} in the image. `gpuhop image build` makes one"
        ) from None


def command(context: ExecContext, keys: Json) -> List[str]:
    """Write sshd's keys and configuration, and return the command that starts it."""
    if not os.getuid():
        with contextlib.suppress(OSError):
            os.makedirs("/run/sshd", exist_ok=True)
    folder = os.urandom(4).hex()
    session_config = files.dumps({"env": context.env, "workdir": context.workdir, "shell": context.shell()})
    session = [
        sys.executable,
        "-I",
        "-S",
        sys.argv[0],
        "ssh-session",
        context.write(f"{folder}/place", os.fsdecode(session_config)),
    ]
    config = {
        "HostKey": context.write(f"{folder}/host", keys["host_key"]),
        "AuthorizedKeysFile": context.write(f"{folder}/keys", keys["public_key"]),
        "AuthenticationMethods": "publickey",
        "PermitRootLogin": "prohibit-password",
        "StrictModes": "no",
        "PrintMotd": "no",
        "LogLevel": "ERROR",
        "Subsystem": f"sftp {which('sftp-server', _SFTP_FOLDERS) or 'sftp-server'}",
        "ForceCommand": "exec " + " ".join(map(shlex.quote, session)),
    }
    text = "".join(f"{key} {value}\n" for key, value in config.items())
    return [_program(context), "-i", "-e", "-f", context.write(f"{folder}/config", text)]


def session(path: str) -> None:
    """Run the client's command, or a shell, with the job's variables and in its folder.

    This is what sshd runs for each session.
    """
    session_config = files.loads(files.read_bytes(path))
    own = {name: value for name, value in os.environ.items() if name.startswith("SSH_") or name == "TERM"}
    requested = own.pop("SSH_ORIGINAL_COMMAND", None)
    argv = session_config["shell"] if requested is None else [session_config["shell"][0], "-c", requested]
    os.chdir(session_config["workdir"])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvpe(argv[0], argv, {**session_config["env"], **own})


def _program(context: ExecContext) -> str:
    """Return the path of sshd, or raise if the job has none."""
    found = None
    if not context.is_wrapped:
        found = context.find("sshd") or which("sshd", "/usr/sbin:/sbin:/usr/local/sbin")
    if not found:
        raise GpuhopError(
            "--ssh needs sshd and Python where the job runs. Use an image with openssh-server, "
            "such as the starter of `gpuhop image build`"
        )
    return os.path.abspath(found)
