"""These helpers wait for something, and ask ever less often while they do."""

import time
from typing import Callable, Optional, TypeVar

Value = TypeVar("Value")


class Backoff:
    """A backoff gives pauses that grow by a factor, from the first to the longest."""

    def __init__(self, first: float, longest: float, factor: float = 1.5) -> None:
        self._first = first
        self._longest = longest
        self._factor = factor
        self._pause = first

    def next_pause(self) -> float:
        pause = self._pause
        self._pause = min(pause * self._factor, self._longest)
        return pause

    def sleep(self) -> None:
        time.sleep(self.next_pause())

    def reset(self) -> None:
        self._pause = self._first


def wait_until(condition: Callable[[], Value], timeout: float, pause: float, longest: Optional[float] = None) -> Value:
    """Return the first true value of `condition`, or its last value once `timeout` seconds have passed.

    It is asked at once, and then after each `pause`. With `longest`, the pauses grow up to that.
    """
    deadline = time.monotonic() + timeout
    backoff = Backoff(pause, longest or pause)
    value = condition()
    while not value and time.monotonic() < deadline:
        backoff.sleep()
        value = condition()
    return value


def retry(attempt: Callable[[], Value], tries: int, backoff: Backoff) -> Value:
    """Return the first true value of `attempt`, or its last value after that many tries."""
    value = attempt()
    for _ in range(tries - 1):
        if value:
            break
        backoff.sleep()
        value = attempt()
    return value


def pause_after(idle_seconds: float) -> float:
    """Return how long to wait before polling a file again: a twentieth of the time since it changed, within bounds."""
    return min(max(idle_seconds / 20, 0.005), 0.25)
