"""Reach the machine that holds a job folder, and call the functions of `gpuhop.host` there."""

from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar

from ..formats.errors import GpuhopError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Unreachable(GpuhopError):
    """No answer came. The call may or may not have been carried out."""


class LoginFailed(Unreachable):
    """Trying again would not help, and could lock the account or send another push."""


class Transport(Protocol):
    is_local: bool

    def call(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result: ...

    def warm_up(self) -> None:
        """Begin to connect, while the client has other work to do."""

    def root(self) -> str:
        """The absolute path of the target's `root`."""

    def python(self) -> str:
        """The Python there that runs the runner."""

    def runner(self) -> str:
        """The path there of this release's `runner.pyz`."""
