"""How a job ended, from the lines that Slurm adds to its log. They outlast Slurm's own memory of the job."""

import re
from typing import Optional

from ...system.formatting import OUT_OF_MEMORY

# Slurm's bad endings, as our state and reason.
MEANINGS = {
    "CANCELLED": ("cancelled", "cancelled in Slurm, not through gpuhop"),
    "TIMEOUT": ("timeout", "reached its time limit"),
    "DEADLINE": ("timeout", "reached its deadline"),
    "OUT_OF_MEMORY": ("oom", OUT_OF_MEMORY),
    "PREEMPTED": ("preempted", "a job of higher priority took its place"),
    "NODE_FAIL": ("lost", "a node failed"),
    "BOOT_FAIL": ("lost", "a node failed to boot"),
}
_CAUSES = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL", "JOB REQUEUE": "REQUEUED"}


def ending(log: str) -> Optional[str]:
    """Slurm's name for the last ending that the log tells of."""
    found = None
    for line in log.splitlines():
        cancelled = re.search(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (.*)\*\*\*", line)
        if cancelled:
            found = next((state for words, state in _CAUSES.items() if words in cancelled.group(1)), "CANCELLED")
        elif re.search(r"Detected \d+ oom.kill event", line):
            found = "OUT_OF_MEMORY"
    return found
