"""These contexts make a call from Python behave like a command: messages are printed, and errors are readable."""

import contextlib
from collections.abc import Iterator

from .. import backends
from ..jobs import records
from ..jobs.handle import JobHandle
from ..remote.system.errors import GpuhopError, explain
from ..transport import LoginFailed
from ..ui import log_handler


@contextlib.contextmanager
def open_job(job: str) -> Iterator[JobHandle]:
    """Yield the handle of a job, given its id or name, with messages and errors treated as in a command."""
    with as_a_command():
        yield JobHandle(records.find(job))


@contextlib.contextmanager
def as_a_command() -> Iterator[None]:
    """Print log messages, turn an OSError into a GpuhopError, and drop all connections after a failed login."""
    log_handler.install()
    try:
        yield
    except LoginFailed:
        backends.disconnect_all()  # The next call is the user's own decision to try again.
        raise
    except OSError as error:
        raise GpuhopError(explain(error)) from error
