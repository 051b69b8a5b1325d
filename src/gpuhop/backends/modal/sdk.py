"""These functions import Modal's SDK, and translate its errors into gpuhop's."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ...remote.system.errors import GpuhopError
from ...transport import LoginFailed, Unreachable

WAITING = ("created", "scheduled", "starting")  # The states of a Sandbox that does not run yet.


def load() -> Any:
    """Import and return the `modal` module."""
    os.environ.setdefault("MODAL_SANDBOX_V2", "0")  # CPU jobs get the same kind of Sandbox as GPU jobs.
    try:
        import modal
    except ImportError:
        raise LoginFailed(
            "a modal target needs Modal's SDK. Install gpuhop with its extra: pip install '.[modal]'"
        ) from None
    return modal


@contextlib.contextmanager
def calling() -> Iterator[Any]:
    """Yield the `modal` module, and raise its errors as LoginFailed, Unreachable or GpuhopError."""
    modal = load()
    errors = modal.exception
    try:
        yield modal
    except errors.AuthError as error:
        raise LoginFailed(f"Modal does not accept your login: {error}\nRun `modal setup`") from None
    except (errors.ServiceError, errors.InternalError, errors.ConnectionError, errors.TimeoutError) as error:
        raise Unreachable(f"Modal does not answer: {error}") from None
    except (ConnectionError, TimeoutError) as error:
        raise Unreachable(f"Modal does not answer: {str(error) or 'timed out'}") from None
    except errors.Error as error:
        raise GpuhopError(f"Modal says: {error}") from None
