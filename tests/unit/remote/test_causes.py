"""A state that the first release stored, with only a sentence, gets the cause that today's runner would store."""

import pytest

from gpuhop.remote.jobdir.result import parse_summary
from gpuhop.remote.system.causes import Cause, cause_of_old_reason

OLD_SUMMARY = {
    "format": 1,
    "submission": 1,
    "pid": 7,
    "state": "failed",
    "reason": "setup failed with exit code 3, so no task started",
    "exit_code": None,
    "began": 1.0,
    "ended": 2.0,
    "updated": 2.0,
    "tasks": {"total": 1, "succeeded": 0, "failed": 0, "running": 0, "pending": 1},
}


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("cancelled by the user", Cause.CANCELLED_BY_USER),
        ("g2: setup was cut short by `exit` or `exec`, so no task started", Cause.SETUP_FAILED),
        ("a check stopped it: data: the quota is nearly used up", Cause.CHECK_FAILED),
        ("the disk is full (/x: No space left on device). Free some space", Cause.DISK_FULL),
        ("the job's processes on g2 were lost: exit code 137", Cause.NODE_FAILURE),
        (
            "the NVIDIA driver on g1 is not working. nvidia-smi says:\nDriver/library version mismatch",
            Cause.DRIVER_MISMATCH,
        ),
        ("the NVIDIA driver on g1 is not working. nvidia-smi says:\nno", Cause.NO_GPU),
        ("--data: /d does not exist. Fill it with --prepare", Cause.MISSING_DATA),
        ("used up its share, $2.50, of the job's cost limit", Cause.COST_LIMIT),
        ("its image cannot be pulled (ErrImagePull): not found", Cause.IMAGE_PULL),
        ("its log did not match quota within 1m", None),
        ("exit code 1", None),
        (None, None),
    ],
)
def test_the_cause_of_an_old_reason(reason, cause):
    assert cause_of_old_reason(reason) is cause


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({}, Cause.SETUP_FAILED),
        ({"cause": None}, None),
        ({"cause": "no-gpu"}, Cause.NO_GPU),
        ({"cause": "later"}, None),
    ],
)
def test_a_reason_is_read_only_where_no_cause_is_stored(stored, cause):
    assert parse_summary(OLD_SUMMARY | stored).cause is cause
