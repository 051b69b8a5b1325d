"""Reach the machine that holds a job folder, and call the functions of `gpuhop.host` there."""

from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Transport(Protocol):
    is_local: bool

    def call(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result: ...

    def root(self) -> str:
        """The absolute path of the target's `root`."""

    def runner(self) -> str:
        """The path there of this release's `runner.pyz`."""
