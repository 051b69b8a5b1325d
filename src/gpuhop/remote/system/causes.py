"""A `Cause` says why a job is in its state, for code. The `reason` beside it says so for people."""

import re
from enum import Enum
from typing import Optional


class Cause(str, Enum):
    """Each value is stored under the key "cause" of `summary.json` and of the journal's "end" event."""

    STARTING = "starting"  # The job is queued only for the moment that a start takes.
    CANCELLED_BY_USER = "cancelled-by-user"
    DEPENDENCY_FAILED = "dependency-failed"  # A job that --after names did not succeed.
    CHECK_FAILED = "check-failed"
    SETUP_FAILED = "setup-failed"
    PYTHON_ENV_FAILED = "python-env-failed"
    MISSING_DATA = "missing-data"
    COST_LIMIT = "cost-limit"
    DISK_FULL = "disk-full"
    IMAGE_PULL = "image-pull"
    NO_GPU = "no-gpu"
    DRIVER_MISMATCH = "driver-mismatch"
    NODE_FAILURE = "node-failure"
    DIVERGED = "diverged"  # By --stop-on-nan.
    TASK_IDLE = "task-idle"
    SAMPLER_FAILED = "sampler-failed"
    INITIALIZER_FAILED = "initializer-failed"  # That of an `Executor`.
    RESULT_NOT_VISIBLE = "result-not-visible"  # The scheduler says that it completed, and storage lags.


# What the operating system, a container runtime or a launcher may print as it fails.
_IN_OUTPUT = (
    (r"disk is full|quota", Cause.DISK_FULL),
    (r"node.* (failed|lost|failure)|NODE_FAIL|BOOT_FAIL", Cause.NODE_FAILURE),
)
# The sentences of the runners and clients that stored no cause. The first that matches counts.
_IN_OLD_REASON = (
    (r"^starting$", Cause.STARTING),
    (r"^cancelled by the user$", Cause.CANCELLED_BY_USER),
    (r"a check stopped it", Cause.CHECK_FAILED),
    (r"^(\S+: )?setup (failed with|was cut short)", Cause.SETUP_FAILED),
    (r"its log (did not match|never matched) ", None),  # The rest is the user's own pattern.
    (r"image cannot be pulled", Cause.IMAGE_PULL),
    *_IN_OUTPUT,
    (r"processes on \S+ were lost", Cause.NODE_FAILURE),
    (r"driver on \S+ is not working.*mismatch", Cause.DRIVER_MISMATCH),
    (r"needs a GPU|driver on \S+ is not working", Cause.NO_GPU),
    (r"^--data: |left nothing in --data", Cause.MISSING_DATA),
    (r"cost limit", Cause.COST_LIMIT),
)


def parse_cause(value: Optional[str]) -> Optional[Cause]:
    """Return the cause that was stored as `value`, or None for one that a later release added."""
    return next((cause for cause in Cause if cause.value == value), None)


def cause_in_output(output: Optional[str]) -> Optional[Cause]:
    """Return the cause that another program's error message shows, if any."""
    for pattern, cause in _IN_OUTPUT:
        if output and re.search(pattern, output, re.S):
            return cause
    return None


def cause_of_old_reason(reason: Optional[str]) -> Optional[Cause]:
    """Return the cause of a state that an earlier release stored with only a reason."""
    for pattern, cause in _IN_OLD_REASON:
        if reason and re.search(pattern, reason, re.S):
            return cause
    return None
