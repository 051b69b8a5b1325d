"""Start and stop runners on a machine that has no scheduler."""

import contextlib
import os
import signal
import sys
import time
from typing import Dict, Optional

from ..formats import files, paths
from ..formats.errors import GpuhopError
from ..formats.files import Json
from ..formats.request import Settings
from ..runner import processes, starts

_SLURM_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")


def preflight(settings_json: Json, is_sweep: bool) -> Json:
    """Refuse what this machine cannot run, and otherwise say how it would be run."""
    from ..runner.gpus import layout

    settings = files.known_fields(Settings, settings_json)
    fitted = layout.plan(settings, is_sweep, os.environ)
    return {"layout": fitted.describe(), "advice": layout.advice(fitted, settings)}


def is_login_node() -> bool:
    configs = (os.environ.get("SLURM_CONF", ""), *_SLURM_CONFIGS)
    if os.environ.get("SLURM_JOB_ID") or not any(map(os.path.exists, configs)):
        return False
    from ..runner.gpus import pool

    try:
        return not pool.discover(os.environ).gpus
    except GpuhopError:  # Login nodes often have nvidia-smi and no driver.
        return True


def claim_submission(folder: str, submission: Json) -> None:
    document = files.pack(dict(submission, submitter=processes.identity()))
    try:
        files.write_atomically(f"{folder}/{paths.submission(submission['number'])}", document, exclusive=True)
    except FileExistsError:
        job_id = os.path.basename(folder)
        raise GpuhopError(
            f"job {job_id} has just been resumed by another command. Try `gpuhop wait {job_id}`"
        ) from None


def start(folder: str, submission: Json, python: Optional[str], secrets: Dict[str, str], force: bool) -> None:
    """Returns once the job runs, or is known to be waiting."""
    import subprocess

    claim_submission(folder, submission)
    number = submission["number"]
    former = starts.list_starts(folder)
    argv = [
        python or sys.executable,
        "-I",
        "-S",
        f"{folder}/{paths.RUNNER}",
        folder,
        str(number),
        "0",
        "--detach",
    ]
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
    if starts.list_starts(folder) == former:
        os.unlink(f"{folder}/{paths.submission(number)}")
        raise GpuhopError(f"the runner did not start: {os.fsdecode(said).strip() or 'it said nothing'}")


def mark_cancelled(folder: str, number: int) -> None:
    # An empty file fits on a full disk. If even that fails, a signal still stops the job.
    with contextlib.suppress(OSError):
        open(f"{folder}/{paths.cancellation(number)}", "a").close()


def cancel(folder: str, number: int, grace: float) -> None:
    """Stop a submission, and wait until its runner and all its processes on this host are gone."""
    mark_cancelled(folder, number)
    for name in starts.list_starts(folder)[-1:]:
        owner = starts.read_optional(f"{folder}/{paths.owner(name)}")
        if owner and owner["submission"] > number:
            return
        if owner and processes.is_alive(owner):
            processes.signal_all([owner["pid"]], signal.SIGTERM)
            deadline = time.monotonic() + 2 * grace + 60
            while processes.is_alive(owner):
                if time.monotonic() > deadline:
                    processes.signal_all([owner["pid"]], signal.SIGKILL)
                    break
                time.sleep(0.02)
    end_survivors(folder, grace)


def end_survivors(folder: str, grace: float) -> None:
    from ..runner import survivors

    names = starts.list_starts(folder)
    if names and starts.runner_is_alive(folder, names[-1]) is False:
        survivors.end_survivors(folder, names, grace)
