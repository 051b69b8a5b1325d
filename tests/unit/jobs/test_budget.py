"""A job's cost limit is shared among its stages and shards, and never exceeded."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuhop.backends.base import Plan
from gpuhop.jobs import budget
from gpuhop.remote.jobdir.spec import Settings, Submission
from gpuhop.remote.system.errors import GpuhopError


def plan(rate, **settings):
    return Plan(Submission(1, Settings(**settings)), "", [], rate=rate)


def budgets(plans, shards=1, spent=0.0):
    return [each.submission.settings.budget for each in budget.allocate(plans, shards, spent)]


def test_with_no_time_and_no_limit_the_default_is_split_among_shards():
    assert budgets([plan(2.0)], shards=4) == [2.5]


def test_a_time_limit_pays_for_that_time_the_grace_and_the_start():
    assert budgets([plan(3.6, time=3600, grace=10)]) == [pytest.approx((3600 + 10 + 1200) / 1000)]


@given(st.floats(1, 1000), st.integers(1, 8), st.floats(0, 0.4))
def test_stages_and_shards_together_stay_within_what_is_left(limit, shards, share_spent):
    stages = [plan(0.1, stage="prepare"), plan(2.0, stage="smoke", smoke=60)]
    *of_stages, each_shard = budgets([*stages, plan(2.0, max_cost=limit)], shards, limit * share_spent)
    assert min(*of_stages, each_shard) > 0
    assert sum(of_stages) + shards * each_shard == pytest.approx(limit * (1 - share_spent))


@pytest.mark.parametrize(
    ("plans", "spent", "words"),
    [
        ([plan(2.0, max_cost=5)], 5.0, "higher --max-cost"),
        ([plan(2.0, stage="smoke", smoke=7200), plan(2.0, max_cost=5)], 0.0, "Shorten it"),
    ],
)
def test_refusals(plans, spent, words):
    with pytest.raises(GpuhopError, match=words):
        budgets(plans, spent=spent)
