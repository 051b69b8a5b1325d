"""SSH keys of gpuhop's own."""

import subprocess

from ..remote.system.errors import GpuhopError


def make_key(path: str) -> None:
    """The public half is written beside it, as PATH.pub."""
    try:
        argv = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "gpuhop", "-f", path]
        subprocess.run(argv, check=True, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        raise GpuhopError("ssh-keygen does not work here. Install OpenSSH's client") from None
