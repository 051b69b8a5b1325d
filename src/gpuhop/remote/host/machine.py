"""Start and stop runners on a machine that has no scheduler."""

import os
import signal
import time
from typing import Dict, Optional

from ..jobdir import paths, starts, submissions
from ..jobdir.spec import Settings, parse_submission
from ..schedulers.slurm import allocation
from ..system import files, login, processes
from ..system.errors import GpuhopError
from ..system.files import Json
from ..system.formatting import count


def preflight(settings_json: Json, is_sweep: bool, tasks: int) -> Json:
    """Refuse what this machine cannot run, and otherwise say how it would be run."""
    from ..gpus import layout
    from ..runner.agent import open_files

    login.adopt()
    settings = files.known_fields(Settings, settings_json)
    allocated = allocation.size(os.environ)
    if (settings.nodes or 1) > max(allocated, 1) or (settings.ranks_per_gpu and not allocated):
        have = f"this allocation has {count(allocated, 'node')}" if allocated else "this is no Slurm allocation"
        option = "--ranks-per-gpu" if settings.ranks_per_gpu and not allocated else f"--nodes {settings.nodes}"
        raise GpuhopError(f"{option} cannot be honoured: {have}. Use --on with a slurm target")
    nodes = settings.nodes or (allocated if is_sweep else 1)
    if nodes > 1:  # This may be a login node, whose GPUs say nothing of the others'.
        return {"layout": f"on {nodes} nodes of this allocation", "tasks_per_gpu": settings.per_gpu or 1}
    fitted = layout.plan(settings, is_sweep, os.environ)
    open_files.check(settings, fitted, tasks)
    return {"layout": fitted.describe(), "tasks_per_gpu": fitted.tasks_per_device}


def is_login_node() -> bool:
    from ..schedulers.slurm.commands import CONFIGS

    if os.environ.get("SLURM_JOB_ID") or not any(map(os.path.exists, (os.environ.get("SLURM_CONF", ""), *CONFIGS))):
        return False
    from ..gpus import pool

    try:
        return not pool.discover(os.environ).gpus
    except GpuhopError:  # Login nodes often have nvidia-smi and no driver.
        return True


def start(
    folder: str, submission: Json, python: str, secrets: Dict[str, str], force: bool, token: str
) -> Optional[str]:
    """Returns once the job runs, or is known to be waiting; with a doubt, if that is unclear."""
    import subprocess

    login.adopt()
    if not submissions.claim(folder, submission, token):
        return (
            None if _has_started(folder, submission["number"]) else "the connection dropped while it was being started"
        )
    number = submission["number"]
    argv = [python, "-I", "-S", f"{folder}/{paths.RUNNER}", folder, str(number), "0", "--detach"]
    # Inside another job's task, the new runner must not be taken for one of that task's processes.
    env = {name: value for name, value in os.environ.items() if name != "GPUHOP_START"}
    try:
        said = subprocess.run(
            argv + ["--former-is-dead"] * force,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=dict(env, **secrets),
            cwd="/",
            start_new_session=True,
        ).stdout
    except OSError as error:
        said = os.fsencode(f"{argv[0]}: {error.strerror}")
    if not _has_started(folder, number):
        submissions.withdraw(folder, number)
        raise GpuhopError(f"the runner did not start: {os.fsdecode(said).strip() or 'it said nothing'}")
    return None


def _has_started(folder: str, number: int) -> bool:
    return bool(starts.of_submission(folder, 0, number))


def cancel(folder: str, number: int) -> None:
    """Stop a submission, and wait until its runner and all its processes on this host are gone."""
    from ..runner.orphans import end_orphans

    settings = parse_submission(files.read_json(f"{folder}/{paths.submission(number)}")).settings
    submissions.mark_cancelled(folder, number)
    names = starts.list_starts(folder)
    owner = starts.read_optional(f"{folder}/{paths.owner(names[-1])}") if names else None
    if not names or (owner and owner["submission"] > number):
        return
    if owner and processes.is_alive(owner):
        processes.signal_all([owner["pid"]], signal.SIGTERM)
        deadline = time.monotonic() + 2 * settings.grace + 60
        while processes.is_alive(owner):
            if time.monotonic() > deadline:
                processes.signal_all([owner["pid"]], signal.SIGKILL)
                time.sleep(1)
                break
            time.sleep(0.02)
    if starts.runner_is_alive(folder, names[-1]) is False:
        login.adopt()
        end_orphans(folder, names, settings)
