import pytest

from gpuhop.remote.jobdir import paths, submissions
from gpuhop.remote.jobdir.spec import Settings, Submission
from gpuhop.remote.schedulers.submit import submit_shards
from gpuhop.remote.system.errors import GpuhopError, Unconfirmed


@pytest.fixture
def folder(tmp_path):
    (tmp_path / paths.SUBMISSIONS).mkdir()
    return tmp_path


def submit(folder, submit_one, find=lambda shard: None):
    submit_shards(str(folder), Submission(1, Settings()), range(4), {"KEY": "value"}, "token", submit_one, find)


def test_no_shard_is_submitted_after_a_cancel(folder):
    submitted = []

    def submit_one(shard):
        submitted.append(shard)
        if shard == 1:
            submissions.mark_cancelled(str(folder), 1)
        return str(shard)

    submit(folder, submit_one)
    assert submitted == [0, 1]
    assert len(list(folder.glob("submissions/*.secrets"))) == 2


def test_a_scheduler_that_is_down_is_asked_once_for_a_lost_answer(folder):
    lookups = []

    def submit_one(shard):
        raise Unconfirmed("timed out")

    def find(shard):
        lookups.append(shard)
        raise GpuhopError("no answer")

    with pytest.raises(Unconfirmed):
        submit(folder, submit_one, find)
    assert lookups == [0]
