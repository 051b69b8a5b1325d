"""Waiting asks at once, then ever less often, and gives up on time."""

import pytest

from gpuhop.remote.system import backoff
from gpuhop.remote.system.backoff import Backoff, retry, wait_until


@pytest.fixture
def pauses(monkeypatch):
    """Replace the clock with one that only sleeping moves, and return the sleeps."""
    slept = []
    monkeypatch.setattr(backoff, "time", type("Clock", (), {"sleep": slept.append, "monotonic": lambda: sum(slept)}))
    return slept


def test_pauses_grow_to_the_longest_and_start_over():
    growing = Backoff(1, 5, factor=2)
    assert [growing.next_pause() for _ in range(5)] == [1, 2, 4, 5, 5]
    growing.reset()
    assert growing.next_pause() == 1


def test_wait_until_returns_the_first_true_value(pauses):
    assert (wait_until(iter([None, "", "found"]).__next__, 60, 2, longest=10), pauses) == ("found", [2, 3])


def test_wait_until_gives_up_at_its_timeout(pauses):
    assert (wait_until(list, 2.5, 1), pauses) == ([], [1, 1, 1])


def test_retry_does_not_sleep_after_its_last_try(pauses):
    assert (retry(list, 3, Backoff(1, 9, factor=2)), pauses) == ([], [1, 2])
