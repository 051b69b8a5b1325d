"""A job becomes the right manifest, and a Job and its pods, cut down to the fields that are read, the right state."""

import pytest

from gpuhop.backends.kubernetes import manifest, states
from gpuhop.remote.jobdir.spec import Settings
from gpuhop.remote.system.causes import Cause

FAILED = {"type": "Failed", "status": "True", "reason": "BackoffLimitExceeded", "message": "Job has reached the limit"}
UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "message": "0/1 nodes are available"}
EVICTED = {"type": "DisruptionTarget", "status": "True", "message": "Eviction API: evicting"}


def job(*conditions, **spec):
    return {"metadata": {"name": "gpuhop-abc-1"}, "spec": spec, "status": {"conditions": list(conditions)}}


def pod(phase, *conditions, **state):
    return {
        "metadata": {"name": "gpuhop-abc-1-x", "creationTimestamp": "2026-01-05T10:00:00Z"},
        "spec": {"nodeName": "node"},
        "status": {
            "phase": phase,
            "conditions": list(conditions),
            "containerStatuses": [{"name": manifest.CONTAINER, "state": state}],
        },
    }


@pytest.mark.parametrize(
    ("described", "pods", "state", "cause"),
    [
        (job(), [], "queued", Cause.STARTING),
        (job(suspend=True), [], "queued", None),
        (job(), [pod("Pending", UNSCHEDULABLE)], "queued", None),
        (job(), [pod("Pending", waiting={"reason": "ContainerCreating"})], "queued", Cause.STARTING),
        (job(), [pod("Pending", waiting={"reason": "ErrImagePull", "message": "i/o timeout"})], "queued", None),
        (job(), [pod("Running", running={})], "running", None),
        (job(FAILED), [pod("Running", running={})], "running", None),
    ],
)
def test_a_job_that_has_not_ended(described, pods, state, cause):
    found = states.pod_state(described, pods, None)
    assert (found.state, found.cause, found.failure) == (state, cause, None)


@pytest.mark.parametrize(
    ("described", "ended", "failure"),
    [
        (job(FAILED), pod("Failed", terminated={"exitCode": 3, "reason": "Error"}), None),
        (job(FAILED), pod("Failed", terminated={"exitCode": 137, "reason": "OOMKilled"}), ("oom", None, 137)),
        (job(FAILED), pod("Failed", EVICTED, terminated={"exitCode": 143}), ("preempted", None, None)),
        (job(FAILED | {"reason": "DeadlineExceeded"}), pod("Failed", terminated={}), ("timeout", None, None)),
        (
            job(),
            pod("Pending", waiting={"reason": "ErrImagePull", "message": "not found"}),
            ("failed", Cause.IMAGE_PULL, None),
        ),
    ],
)
def test_a_job_that_has_ended(described, ended, failure):
    found = states.pod_state(described, [ended], None)
    assert found.state == "ended"
    assert (found.failure and (found.failure.state, found.failure.cause, found.failure.exit_code)) == failure


def test_a_manifest_asks_for_what_the_job_needs_and_holds_none_of_the_users_text():
    settings = Settings(gpus=2, image="me/base:1", env={"A": "$(private)"}, setup=["echo private"])
    made = manifest.job("gpuhop-abc-1", settings, {"volume": "claim"}, "NVIDIA-H100", requeues=False)
    spec = made["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    assert (container["image"], int(container["resources"]["limits"]["nvidia.com/gpu"])) == ("me/base:1", 2)
    assert spec["nodeSelector"] == {manifest.PRODUCT_LABEL: "NVIDIA-H100"}
    assert {"claimName": "claim"}.items() <= next(
        filter(None, (each.get("persistentVolumeClaim") for each in spec["volumes"]))
    ).items()
    assert "private" not in str(made)


@pytest.mark.parametrize(
    ("fault", "state"),
    [
        (states.StartFault(100, 900), "queued"),
        (states.StartFault(901, 900), "ended"),
        (states.StartFault(1, 900, "Failed to pull image: manifest unknown"), "ended"),
    ],
)
def test_a_failing_pull_ends_a_job_only_if_it_lasts(fault, state):
    backing_off = pod("Pending", waiting={"reason": "ImagePullBackOff", "message": "Back-off pulling image"})
    assert states.pod_state(job(), [backing_off], fault).state == state
