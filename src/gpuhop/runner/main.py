"""The entry point of `runner.pyz`: runner.pyz FOLDER SUBMISSION SHARD [--detach] [--former-is-dead]"""

import os
import sys

from ..formats import files, paths
from ..formats.errors import GpuhopError, explain
from ..formats.request import Job, parse_submission
from . import starts
from .coordinator import Coordinator
from .loop import Loop


def main() -> None:
    folder, number, shard, *flags = sys.argv[1:]
    if "--detach" in flags:
        if os.fork():
            os._exit(0)
        os.setsid()
    try:
        _run(folder, int(number), int(shard), "--former-is-dead" in flags)
    except GpuhopError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(explain(error, folder))


def _run(folder: str, number: int, shard: int, former_is_dead: bool) -> None:
    job = files.known_fields(Job, files.read_json(f"{folder}/{paths.JOB}"))
    submission = parse_submission(files.read_json(f"{folder}/{paths.submission(number)}"))
    start = starts.claim(folder, shard, number, former_is_dead)
    # Whoever started us reads errors from our output, until it is closed to say that the job has settled.
    starter = [os.dup(1)]
    log = os.open(f"{folder}/{paths.runner_log(start.name)}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)

    def settled() -> None:
        while starter:
            os.close(starter.pop())

    Coordinator(Loop(), start, job, submission).run(settled)
