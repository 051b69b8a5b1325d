"""A transport calls the endpoints of `remote/` on the machine that holds a job folder: here, or over SSH or exec."""

from collections.abc import Callable, Iterator
from typing import IO, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from ..remote.system.errors import GpuhopError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Unreachable(GpuhopError):
    """The target did not answer. What it was asked may or may not have been carried out."""


class LoginFailed(Unreachable):
    """A login failed. Trying again would not help, and could lock the account or send another 2FA push."""


class Stream(NamedTuple):
    """A `Stream` is a two-way byte channel to an endpoint."""

    reader: IO[bytes]
    writer: IO[bytes]
    close: Callable[[], str]  # Returns the error output of the process that carried it.


# An endpoint that reads and writes for as long as it likes. If it raises, its output ends with a `wire.Failure`.
Conversation = Callable[Concatenate[IO[bytes], IO[bytes], Arguments], None]


class Transport(Protocol):
    """A `Transport` calls endpoints on one machine."""

    is_local: bool

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """Run an endpoint. Its result has the same type, and any error is a GpuhopError, wherever it runs."""

    def begin(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Callable[[], Result]:
        """Send a call without waiting, so that it shares a round trip with the next. Calls run in order.

        Return a function that waits for the result. Wait for a large one before sending much more.
        """

    def iterate(
        self, function: Callable[Arguments, Iterator[Result]], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Iterator[Result]:
        """Yield what a generator endpoint yields, in one round trip. Other calls may be made meanwhile."""

    def stream(self, function: Conversation[Arguments], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Stream:
        """Talk to the function over a session of its own, beside the one that serves calls."""

    def warm_up(self) -> None:
        """Begin to connect, while the client has other work to do."""

    def forbid_prompts(self) -> None:
        """Have a login fail, rather than ask for a password or a second factor."""

    def root(self) -> str:
        """Return the absolute path of the target's `root`."""

    def python(self) -> str:
        """Return the path of the Python on the target that runs the runner."""

    def runner(self) -> tuple[str, Callable[[], None]]:
        """Begin to install this release's `runner.pyz`. Return its path, and a function that raises if that failed."""
