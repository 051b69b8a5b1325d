"""These functions reach a rented instance by SSH, with a key of gpuhop's own."""

import contextlib
import os
import time
from collections.abc import Callable

from ...config.paths import home
from ...remote.system import files, formatting
from ...remote.system.backoff import Backoff
from ...remote.system.errors import GpuhopError
from ...transport import Unreachable
from ...transport.keys import make_key
from ...transport.rpc import Command
from ..pods import request
from ..pods.connection import PodConnection
from . import rentals
from .provider import Instance, NoAddress, Provider, SshAddress, Unanswered

_SECONDS_TO_GET_AN_ADDRESS = 90.0  # From the container's start.


def root(provider: Provider) -> str:
    """Return the folder on an instance that holds the job folders."""
    return f"{provider.mount}/gpuhop"


def connect(provider: Provider, name: str, instance_id: str, address: SshAddress) -> PodConnection:
    """Return a connection that has answered. The host key is trusted on first use, and checked from then on."""
    options = {
        "IdentityFile": f'"{_private_key()}"',
        "UserKnownHostsFile": f'"{rentals.known_hosts(name)}"',
        "HostKeyAlias": name,
        "StrictHostKeyChecking": "accept-new",
        "IdentitiesOnly": "yes",
        "BatchMode": "yes",
        "ControlPath": "none",
        "RemoteCommand": "none",
        "RequestTTY": "no",
        "ClearAllForwardings": "yes",
        "ForwardAgent": "no",
        "ConnectTimeout": 10,
        "ServerAliveInterval": 5,
        "LogLevel": "ERROR",
    }
    flags = [*provider.target.settings.get("ssh_args", []), *(f"-o{key}={value}" for key, value in options.items())]
    argv = ["ssh", *flags, "-p", str(address.port), "-l", address.user, "--", address.host]
    connection = PodConnection(Command(f"the pod {instance_id}", argv), name, root(provider))
    connection.phase()
    return connection


def wait_and_connect(
    provider: Provider, instance: Instance, may_wait: Callable[[], bool]
) -> tuple[PodConnection, SshAddress]:
    """Wait for a new instance to come up, and return a connection to it and its address."""
    limit = request.boot_time(provider.target.settings)
    until, backoff, why = time.time() + limit, Backoff(0.25, 5.0, factor=1.3), "it did not come up"
    current: Instance | None = instance
    up_since = None
    while current and not current.is_stopped and time.time() < until and may_wait():
        if current.address:
            try:
                return connect(provider, instance.name, instance.id, current.address), current.address
            except Unreachable as error:
                why = str(error)
        else:
            why = f"it is {current.state.lower()}, and has no public address"
            up_since = (up_since or time.time()) if current.is_up else None
            if up_since and time.time() - up_since > min(_SECONDS_TO_GET_AN_ADDRESS, limit / 4):
                raise NoAddress(f"the pod could not be reached: {why}")
        backoff.sleep()
        with contextlib.suppress(Unanswered):
            current = provider.instance(instance.id)
    if current is None:
        raise GpuhopError(
            f"the pod ended itself before it could be reached ({why}). Does its image have Python 3 and sshd?"
        )
    message = f"the pod could not be reached within {formatting.duration(limit)}: {why}"
    if tail := " / ".join(provider.log_tail(instance.id, 3)):
        message += f". Its log ends: {tail}"
    raise GpuhopError(message)


def public_key() -> str:
    return files.read_bytes(f"{_private_key()}.pub").decode().strip()


def _private_key() -> str:
    """Return the path of the key, and make it if need be. The account's own keys are left alone."""
    # Every provider shares it. It keeps this name because the first release's running pods accept only it.
    path = f"{home()}/ssh/key/runpod"
    if not os.path.exists(path):
        tmp = f"{home()}/ssh/.{os.urandom(4).hex()}"
        os.makedirs(tmp, 0o700)
        make_key(f"{tmp}/{os.path.basename(path)}")
        with contextlib.suppress(OSError):  # Another command was quicker.
            os.rename(tmp, os.path.dirname(path))
    return path
