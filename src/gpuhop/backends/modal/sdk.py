"""Import the SDK, and put its errors into our words."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ...remote.system.errors import GpuhopError
from ...transport import LoginFailed, Unreachable

WAITING = ("created", "scheduled", "starting")  # The states of a Sandbox that does not run yet.


def load() -> Any:
    os.environ.setdefault("MODAL_SANDBOX_V2", "0")  # The kind that GPUs always get, for CPU jobs too.
    try:
        import modal
    except ImportError:
        raise LoginFailed(
            "a modal target needs Modal's SDK. Install gpuhop with its extra: pip install '.[modal]'"
        ) from None
    return modal


@contextlib.contextmanager
def calling() -> Iterator[Any]:
    modal = load()
    errors = modal.exception
    try:
        yield modal
    except errors.AuthError as error:
        raise LoginFailed(f"Modal does not accept your login: {error}\nRun `modal setup`") from None
    except (errors.ServiceError, errors.InternalError, errors.ConnectionError, errors.TimeoutError) as error:
        raise Unreachable(f"Modal does not answer: {error}") from None
    except (ConnectionError, TimeoutError) as error:
        raise Unreachable(f"Modal does not answer: {error or 'timed out'}") from None
    except errors.Error as error:
        raise GpuhopError(f"Modal says: {error}") from None
