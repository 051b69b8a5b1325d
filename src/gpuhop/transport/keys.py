"""This module generates gpuhop's own SSH keys."""

from ..remote.system.commands import run_command, which
from ..remote.system.errors import GpuhopError


def make_key(path: str) -> None:
    """Make a key pair. The public half is written beside it, as PATH.pub."""
    argv = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "gpuhop", "-f", path]
    if not which(argv[0]) or run_command(argv, None).code:
        raise GpuhopError("ssh-keygen does not work here. Install OpenSSH's client")
