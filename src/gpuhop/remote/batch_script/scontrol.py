"""This is `scontrol` for a script that has no Slurm job of its own. It shows host names and the job, and requeues."""

import os
import sys

from ..system import hostlist
from . import emulation


def main(*arguments: str) -> None:
    words = [word for word in arguments if not word.startswith("-")]
    action, entity = (word.lower() for word in [*words, "", ""][:2])
    if action == "show" and entity in ("hostname", "hostnames"):
        print("\n".join(hostlist.expand(words[2] if words[2:] else os.environ["SLURM_JOB_NODELIST"])))
    elif action == "show" and entity.partition("=")[0] in ("job", "jobs", "jobid"):
        separator = " " if {"-o", "--oneliner"}.intersection(arguments) else "\n   "
        print(separator.join(f"{name}={value}" for name, value in emulation.read_job().record.items()))
    elif action == "requeue":
        _requeue(entity)
    elif action == "show":  # It would only have printed something.
        sys.exit(f"gpuhop: without a Slurm job of its own, the script has no `scontrol show {entity}`")
    else:
        emulation.refuse(f"without a Slurm job of its own, the script has no `scontrol {action}`")


def _requeue(job_id: str) -> None:
    """Ask the runner to stop the script and to start it again."""
    element = f"{os.environ.get('SLURM_ARRAY_JOB_ID')}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    if job_id not in (os.environ["SLURM_JOB_ID"], element):
        emulation.refuse(f"`scontrol requeue` takes the script's own $SLURM_JOB_ID, and not '{job_id}'")
    if not emulation.read_job().may_requeue:
        sys.exit("scontrol: the job cannot be requeued, since it has --no-requeue")
    open(emulation.state_path(emulation.REQUEUE), "w").close()
