"""What Run:ai or a pod's service says, and what the job folder says, become one outcome."""

import dataclasses
import json

import pytest

from gpuhop.backends.pods import states as pod_states
from gpuhop.backends.pods.mirror import Mirror, PodRecord
from gpuhop.backends.runai import states as runai_states
from gpuhop.remote.jobdir.result import Outcome
from gpuhop.remote.schedulers.runai import RunaiShard, Workload
from gpuhop.remote.system.causes import Cause
from shards import shard

NOT_STARTED = shard(has_started=False, starts=[])


@pytest.mark.parametrize(
    ("own", "workload", "state", "cause"),
    [
        (shard("failed"), Workload("succeeded"), "failed", None),
        (shard("succeeded"), Workload("running"), "succeeded", None),
        (shard("running"), Workload("running"), "running", None),
        (shard("running"), Workload("pending", "no quota"), "queued", None),
        (shard("running"), Workload("completed"), "lost", Cause.RESULT_NOT_VISIBLE),
        (shard("running"), Workload("failed", is_oom=True), "oom", None),
        (shard("running"), Workload("timedout"), "timeout", None),
        (shard("running", is_cancelled=True), None, "cancelled", Cause.CANCELLED_BY_USER),
        (NOT_STARTED, Workload("running"), "queued", Cause.STARTING),
        (NOT_STARTED, Workload("pending", "Back-off pulling image"), "failed", Cause.IMAGE_PULL),
        (NOT_STARTED, Workload("failed", said="Disk quota exceeded"), "failed", Cause.DISK_FULL),
        (NOT_STARTED, None, "lost", None),
    ],
)
def test_a_runai_workload(own, workload, state, cause):
    outcome = runai_states.outcome_of(RunaiShard(own, None, is_new=False), workload, outage=None)
    assert (outcome.state, outcome.cause, outcome.native_id) == (state, cause, "gpuhop-abc-1")


def test_a_runai_outage_is_no_ending():
    assert runai_states.outcome_of(RunaiShard(shard("running"), None, False), None, "down")[:2] == ("unknown", "down")


def closed_pod(failure=None, **changes):
    pod = PodRecord("gpuhop-abc-1", 1, 0, 0.0, native_id="7", state="ended", is_closed=True, **changes)
    if failure:
        pod.fail(failure)
    return pod


@pytest.mark.parametrize(
    ("own", "pod", "is_run", "state", "words"),
    [
        (shard("succeeded"), closed_pod(), True, "succeeded", ""),
        (shard("succeeded"), closed_pod(Outcome("oom", "no memory")), True, "oom", "no memory"),
        (shard("succeeded"), closed_pod(Outcome("oom", "no memory")), False, "succeeded", "but Cloud says: no memory"),
        (shard("running"), closed_pod(last_words="Killed"), True, "lost", "left no result: Killed"),
        (
            shard("running"),
            closed_pod(Outcome("preempted", "evicted"), may_requeue=True),
            True,
            "queued",
            "only a client",
        ),
        (NOT_STARTED, closed_pod(last_words="sh: no"), True, "failed", "did not start: sh: no"),
        (NOT_STARTED, closed_pod(), True, "lost", "with no volume"),
        (NOT_STARTED, None, True, "lost", "never submitted"),
    ],
)
def test_a_pod(tmp_path, own, pod, is_run, state, words):
    outcome = pod_states.outcome_of(Mirror(str(tmp_path)), own, pod, is_run, "Cloud")
    assert (outcome.state, words in (outcome.reason or ""), outcome.needs_submit) == (state, True, state == "queued")


def test_a_pods_failure_keeps_its_cause_on_disk():
    failure = Outcome("timeout", "any words", Cause.COST_LIMIT, 3)
    stored = json.loads(json.dumps(dataclasses.asdict(closed_pod(failure))))
    assert PodRecord.from_json(stored).failure_outcome.cause is Cause.COST_LIMIT
    assert PodRecord.from_json(stored).failure_outcome == failure


def test_a_pod_record_of_the_first_release_gets_its_cause():
    reason = "its image cannot be pulled (ErrImagePull): not found"
    stored = {
        "format": 1,
        "name": "n",
        "submission": 1,
        "shard": 0,
        "asked": 1.0,
        "failure": ["failed", reason, 9, None, False],
    }
    assert PodRecord.from_json(stored).failure_outcome == Outcome("failed", reason, Cause.IMAGE_PULL, exit_code=9)
