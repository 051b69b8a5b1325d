"""Find out what a machine offers, and prove that jobs can run on it."""

import contextlib
import os
import re
import sys
from typing import Dict, List, Optional

from ..containers import images
from ..gpus import pool
from ..schedulers.slurm import commands
from ..system import files, login
from ..system.commands import which
from ..system.errors import GpuhopError
from ..system.files import Json

_SHARED_TYPES = re.compile(r"nfs|lustre|gpfs|beegfs|ceph|weka|panfs|cifs|fuse\.(gluster|daos|quobyte)")


def discover() -> Json:
    login.adopt()
    has_slurm = bool(which("sbatch", login.environment().get("PATH", "")))
    facts: Json = {"host": os.uname().nodename, "python": describe_python(), "has_slurm": has_slurm}
    facts.update(runtimes=images.runtimes([]), folders=_roomy_folders(must_be_shared=has_slurm))
    if has_slurm:
        answer = commands.run(["sinfo", "-h", "-o", "%P|%l|%G"])
        if answer.code:
            raise GpuhopError(f"Slurm is installed on {facts['host']}, but sinfo says: {answer.output}")
        query = ["sacctmgr", "-n", "-P", "show", "associations", f"user={commands.user()}", "format=account"]
        accounts = commands.run(query)
        facts.update(
            partitions=parse_partitions(answer.out), accounts=sorted(set(accounts.out.split() * (not accounts.code)))
        )
    else:
        with contextlib.suppress(GpuhopError):  # `target check` tells of a broken driver.
            facts["gpus"] = describe_gpus()
    return facts


def parse_partitions(text: str) -> List[Json]:
    """From rows of `name|time limit|gres`, where gres is like `gpu:a100:4(S:0-1),shard:8` or `(null)`."""
    partitions: Dict[str, Json] = {}
    for row in (line.strip().split("|") for line in text.splitlines() if line.count("|") == 2):
        name = row[0].rstrip("*")
        entry = partitions.setdefault(name, {"name": name, "default": row[0] != name, "time": row[1], "gpus": []})
        for gres in re.sub(r"\([^)]*\)", "", row[2]).split(","):
            if gres.startswith("gpu:") and gres[4:] not in entry["gpus"]:
                entry["gpus"].append(gres[4:])
    return list(partitions.values())


def describe_python() -> str:
    return f"{sys.executable} ({'.'.join(map(str, sys.version_info[:3]))})"


def describe_gpus() -> str:
    login.adopt()
    names = [gpu.name or "GPU" for gpu in pool.discover(os.environ).gpus]
    return ", ".join(f"{names.count(name)} x {name}" for name in sorted(set(names))) or "none"


def check_root(root: str) -> int:
    """Returns the free bytes."""
    os.makedirs(root, exist_ok=True)
    probe = f"{root}/.probe-{os.getpid()}"
    files.write_atomically(probe, os.urandom(65536))
    os.unlink(probe)
    return _free_bytes(root)


def check_setup(setup: List[str]) -> str:
    answer = images.after_setup(setup, "true", 300)
    if answer.code:
        raise GpuhopError(answer.output)
    return "runs"


def check_runtime(setup: List[str], runtime: str) -> str:
    if runtime not in images.runtimes(setup):
        raise GpuhopError(f"{runtime} was not found")
    if runtime in ("docker", "podman"):
        answer = images.after_setup(setup, f"{runtime} info >/dev/null", 120)
        if answer.code:
            raise GpuhopError(answer.output)
    return runtime


def check_request(script: str) -> str:
    answer = commands.sbatch(script, "--test-only")
    if answer.code:
        raise GpuhopError(answer.err.strip() or answer.output)
    return "a job with the target's settings would be accepted"


def _roomy_folders(must_be_shared: bool) -> List[Json]:
    """The roomiest first. Home wins unless another has twice its space."""
    home, user, env = os.path.expanduser("~"), commands.user(), login.environment()
    named = [env[name] for name in ("SCRATCH", "PSCRATCH", "WORK") if env.get(name)]
    usual = [f"{top}/{user}" for top in ("/scratch", "/scratch/users", "/work", "/data", "/lustre", "/raid")]
    found: List[Json] = [{"path": home, "is_home": True, "free": _free_bytes(home), "rank": 2 * _free_bytes(home)}]
    for path in dict.fromkeys(named + usual + [f"{home}/scratch"]):
        if os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK):
            is_shared = os.stat(path).st_dev == os.stat(home).st_dev or _SHARED_TYPES.match(_file_system(path) or "")
            if is_shared or not must_be_shared:
                # What the site names as scratch is meant for this, and a home's quota does not show as space.
                found.append(
                    {
                        "path": path,
                        "is_home": False,
                        "free": _free_bytes(path),
                        "rank": _free_bytes(path) * (100 if path in named else 1),
                    }
                )
    return sorted(found, key=lambda entry: -entry["rank"])


def _free_bytes(path: str) -> int:
    usage = os.statvfs(path)
    return usage.f_bavail * usage.f_frsize


def _file_system(path: str) -> Optional[str]:
    with contextlib.suppress(OSError, ValueError):
        rows = [line.split() for line in os.fsdecode(files.read_bytes("/proc/self/mounts")).splitlines()]
        above = [row for row in reversed(rows) if f"{os.path.realpath(path)}/".startswith(row[1].rstrip("/") + "/")]
        return max(above, key=lambda row: len(row[1]))[2]
    return None
