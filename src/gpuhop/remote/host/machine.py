"""These endpoints start and stop runners on a machine that has no scheduler."""

import os
import signal
import time
from typing import Dict, NamedTuple, Sequence

from .. import schedulers
from ..jobdir import paths, starts, submissions
from ..jobdir.spec import Settings, Submission, read_submission
from ..system import login, processes, wire
from ..system.backoff import wait_until
from ..system.errors import GpuhopError, Unconfirmed
from ..system.formatting import count


class Fit(NamedTuple):
    """A fit says how a machine would run a job."""

    description: str
    tasks_per_gpu: int


@wire.endpoint
def fit(settings: Settings, is_sweep: bool, tasks: int, scheduler_names: Sequence[str]) -> Fit:
    """Refuse what this machine cannot run, and otherwise say how it would be run.

    Inside an allocation of one of those schedulers, the job may use all of its nodes.
    """
    from ..gpus import layout
    from ..runner.agent import open_files

    login.adopt()
    allocation = schedulers.find_allocation(scheduler_names, os.environ)
    allocated = allocation.size() if allocation else 0
    if (settings.nodes or 1) > max(allocated, 1) or (settings.ranks_per_gpu and not allocated):
        have = f"this allocation has {count(allocated, 'node')}" if allocated else "this is not a Slurm allocation"
        option = "--ranks-per-gpu" if settings.ranks_per_gpu and not allocated else f"--nodes {settings.nodes}"
        raise GpuhopError(f"{option} is not supported: {have}. Use --on with a slurm target")
    nodes = settings.nodes or (allocated if is_sweep else 1)
    if nodes > 1:  # This may be a login node, whose GPUs say nothing of the others'.
        return Fit(f"on {nodes} nodes of this allocation", settings.per_gpu or 1)
    fitted = open_files.fit(settings, layout.plan(settings, is_sweep, os.environ))
    open_files.check(settings, fitted, tasks)
    return Fit(fitted.describe(), 1 if fitted.is_auto else fitted.tasks_per_device)


def is_login_node(scheduler_names: Sequence[str]) -> bool:
    """Tell whether this machine submits jobs to one of those schedulers, and has no GPU."""
    if not any(schedulers.load(name).is_login_node() for name in scheduler_names):
        return False
    from ..gpus import pool

    try:
        return not pool.discover(os.environ).gpus
    except GpuhopError:  # Login nodes often have nvidia-smi and no driver.
        return True


@wire.endpoint
def start(
    folder: str,
    submission: Submission,
    python: str,
    secrets: Dict[str, str],
    force: bool,
    token: str,
    scheduler_names: Sequence[str],
) -> None:
    """Start a runner, and return once the job runs or is known to be waiting."""
    import subprocess

    login.adopt()
    number = submission.number
    if not submissions.claim(folder, submission, token):
        if not starts.of_submission(folder, 0, number):
            raise Unconfirmed(submissions.DROPPED)
        return
    argv = [python, "-I", "-S", f"{folder}/{paths.RUNNER}", folder, str(number), "0", "--detach"]
    if force:
        argv.append("--former-is-dead")
    allocation = schedulers.find_allocation(scheduler_names, os.environ)
    if allocation:
        argv.append(f"--inside={allocation.scheduler}")
    # Inside another job's task, the new runner must not be taken for one of that task's processes.
    env = {name: value for name, value in os.environ.items() if name != "GPUHOP_START"}
    try:
        # The runner closes its output when the job has settled, and lives on.
        output = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=dict(env, **secrets),
            cwd="/",
            start_new_session=True,
        ).stdout
    except OSError as error:
        output = os.fsencode(f"{argv[0]}: {error.strerror}")
    if not starts.of_submission(folder, 0, number):
        submissions.withdraw(folder, number)
        raise GpuhopError(f"the runner did not start: {os.fsdecode(output).strip() or 'it printed nothing'}")


@wire.endpoint
def cancel(folder: str, number: int) -> None:
    """Stop a submission, and wait until its runner and all its processes on this host are gone."""
    from ..runner.orphans import end_orphans

    settings = read_submission(folder, number).settings
    submissions.mark_cancelled(folder, number)
    names = starts.list_starts(folder)
    owner = starts.read_optional(f"{folder}/{paths.owner(names[-1])}") if names else None
    if not names or (owner and owner["submission"] > number):
        return
    if owner and processes.is_alive(owner):
        processes.signal_all([owner["pid"]], signal.SIGTERM)
        if not wait_until(lambda: not processes.is_alive(owner), 2 * settings.grace + 60, 0.02):
            processes.signal_all([owner["pid"]], signal.SIGKILL)
            time.sleep(1)
    if starts.runner_is_alive(folder, names[-1]) is False:
        login.adopt()
        end_orphans(folder, names, settings)
