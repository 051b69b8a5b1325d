"""This claims a start of a shard, and runs its coordinator. `remote/main.py` has the arguments."""

import os
import sys
from typing import List, Optional

from ... import schedulers
from ...jobdir import notifications, paths, starts
from ...jobdir.batch_script import native_indices
from ...jobdir.notifications import Request
from ...jobdir.spec import Job, Submission, read_job, read_submission
from ...schedulers.base import Allocation
from ...schedulers.managed_start import BatchStart, ManagedStart
from ...system.errors import GpuhopError, explain, explain_any
from ...system.files import known_fields, loads
from ...system.loop import Loop
from .coordinator import Coordinator


def main(folder: str, number: str, shard: str, *flags: str) -> None:
    """Run the shard, in the background with --detach, and exit."""
    if "--detach" in flags:
        if os.fork():
            os._exit(0)
        os.setsid()
    try:
        sys.exit(_run(folder, int(number), int(shard), list(flags)))
    except GpuhopError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(explain(error, folder))


def _run(folder: str, number: int, shard: int, flags: List[str]) -> int:
    """Run the shard to its end, and return the exit code."""
    job, submission = read_job(folder), read_submission(folder, number)
    sent_request = os.environ.pop(notifications.REQUEST_VARIABLE, None)
    started_by = "slurm" if "--slurm" in flags else _flag_value(flags, "--scheduler")
    inside = started_by or _flag_value(flags, "--inside")
    allocation = schedulers.load(inside).allocation(os.environ) if inside else None
    managed: Optional[ManagedStart] = None
    if "--pod" in flags:
        from ...pod import pod_start

        spec = pod_start.take_spec()
        submission = submission._replace(settings=pod_start.fit(spec, job, submission.settings))
        start = pod_start.claim(spec)
        managed = pod_start.PodStart(start, submission.settings, spec)
    elif started_by:
        title = schedulers.load(started_by).title
        if allocation is None:
            raise GpuhopError(f"this script must be started by {title}. To submit it again: gpuhop resume {job.id}")
        if allocation.element is not None and native_indices(job):
            shard = native_indices(job).index(allocation.element)
        # A scheduler starts a job again only once it has ended, and the client resumes one only after that.
        start = starts.claim(folder, shard, number, former_is_dead=True)
        managed = BatchStart(start, job, submission.settings, title, allocation)
    else:
        start = starts.claim(folder, shard, number, former_is_dead="--former-is-dead" in flags)

    # The launcher reads errors from our output. Closing that tells it that the job has started, or is queued.
    launcher_pipes = [os.dup(1)]
    log = os.open(f"{folder}/{paths.runner_log(start.name)}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)

    def release_launcher() -> None:
        while launcher_pipes:
            os.close(launcher_pipes.pop())

    result = Coordinator(Loop(), start, job, submission, managed, allocation).run(release_launcher)
    settings = submission.settings
    if (settings.notify or settings.on_end) and not start.member and not (managed and managed.may_start_again(result)):
        _announce_end(folder, job, submission, sent_request, managed, allocation if started_by else None)
    return managed.leave(result) if managed else 0


def _announce_end(
    folder: str,
    job: Job,
    submission: Submission,
    sent_request: Optional[str],
    managed: Optional[ManagedStart],
    allocation: Optional[Allocation],
) -> None:
    """Carry out --notify and --on-end. Nothing that goes wrong in that may change the job's state."""
    try:
        from ...notify import at_end

        if sent_request:
            request: Optional[Request] = known_fields(Request, loads(os.fsencode(sent_request)))
        else:
            request = notifications.read_request(folder)
        if request:
            at_end.announce(folder, job, submission, request, managed, allocation)
    except Exception as error:
        print(f"the job's end was not announced: {explain_any(error)}", file=sys.stderr)


def _flag_value(flags: List[str], name: str) -> Optional[str]:
    return next((flag.partition("=")[2] for flag in flags if flag.startswith(f"{name}=")), None)
