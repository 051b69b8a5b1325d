"""These contexts give a call from Python what a command has: printed messages, and errors as sentences."""

import contextlib
from collections.abc import Iterator

from .. import backends
from ..jobs import records
from ..jobs.handle import JobHandle
from ..remote.system.errors import GpuhopError, explain
from ..transport import LoginFailed
from ..ui import log_handler


@contextlib.contextmanager
def opened(job: str) -> Iterator[JobHandle]:
    with as_a_command():
        yield JobHandle(records.find(job))


@contextlib.contextmanager
def as_a_command() -> Iterator[None]:
    log_handler.install()
    try:
        yield
    except LoginFailed:
        backends.disconnect_all()  # The next call is the user's own decision to try again.
        raise
    except OSError as error:
        raise GpuhopError(explain(error)) from error
