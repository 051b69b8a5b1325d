"""These functions give jobs host names, in an SSH config file of gpuhop's own. Each job has its own keys."""

import contextlib
import os
import re
import shlex
import sys

from ...config.paths import home, job_ssh_folder
from ...model.status import Record
from ...remote.system import files
from ...remote.system.errors import GpuhopError
from ...remote.system.files import Json
from ...transport.keys import make_key


def config_path() -> str:
    return f"{home()}/ssh/config"


def include_line() -> str:
    return f'Include "{config_path()}"' if " " in config_path() else f"Include {config_path()}"


def is_included() -> bool:
    """Tell whether the user's ~/.ssh/config includes gpuhop's file."""
    with contextlib.suppress(OSError):
        lines = os.fsdecode(files.read_bytes(os.path.expanduser("~/.ssh/config"))).splitlines()
        return any(config_path() in line and line.strip().lower().startswith("include") for line in lines)
    return False


def add(record: Record, user: str) -> str:
    """Make a job's keys and its entry in the config file, and return its host name."""
    folder, host = job_ssh_folder(record.id), f"gpuhop-{record.id}"
    os.makedirs(folder, 0o700, exist_ok=True)
    for key in ("client", "host"):
        if not os.path.exists(f"{folder}/{key}.pub"):
            make_key(f"{folder}/{key}")
    files.write_atomically(f"{folder}/known", f"{host} ".encode() + files.read_bytes(f"{folder}/host.pub"))
    proxy = ["env", f"GPUHOP_HOME={home()}", sys.executable, "-P", "-m", "gpuhop", "forward", "--sshd", record.id]
    options = {
        "User": user,
        "ProxyCommand": shlex.join(proxy),
        "IdentityFile": f'"{folder}/client"',
        "UserKnownHostsFile": f'"{folder}/known"',
        "HostKeyAlias": host,
        "StrictHostKeyChecking": "yes",
        "IdentitiesOnly": "yes",
        "ControlPath": "none",
        "RemoteCommand": "none",
    }
    names = [host]
    if re.fullmatch(r"[a-z0-9_.-]+", record.name):
        names.append(f"gpuhop-{record.name}")
    lines = [f"Host {' '.join(names)}", *(f"    {key} {value.replace('%', '%%')}" for key, value in options.items())]
    files.write_atomically(f"{folder}/entry", os.fsencode("\n".join([*lines, ""])))
    _write_config()
    return host


def keys(job_id: str) -> Json:
    """Return the keys that the job's sshd needs: its own private key, and the client's public key."""
    try:
        host, public = (
            files.read_bytes(f"{job_ssh_folder(job_id)}/{name}").decode() for name in ("host", "client.pub")
        )
    except FileNotFoundError:
        raise GpuhopError(f"job {job_id} has no host name. To make one: gpuhop shell {job_id} --ssh -d") from None
    return {"host_key": host, "public_key": public}


def drop_removed_jobs() -> None:
    """Rewrite the config file without the jobs whose keys have been removed with them."""
    if os.path.exists(config_path()):
        _write_config()


def _write_config() -> None:
    """Write the config file from every job's entry, newest first, so that a job's name means its newest job."""
    entries = filter(
        os.path.exists, (f"{job_ssh_folder(name)}/entry" for name in files.list_folder(job_ssh_folder("")))
    )
    texts = map(files.read_bytes, sorted(entries, key=os.path.getmtime, reverse=True))
    files.write_atomically(config_path(), b"\n".join([b"# Written by gpuhop.\n", *texts]), mode=0o600)
