"""This module lets the client work while it waits for a target."""

import contextlib
import threading
from collections.abc import Callable

from ..remote.system.errors import GpuhopError
from . import Result


def in_background(ask: Callable[[], Result]) -> Callable[[], Result]:
    """Call `ask` in another thread, and return a function that waits for its result.

    If it has failed, that function calls it again, so that the error is raised where it can be handled.
    """
    results: list[Result] = []

    def run() -> None:
        with contextlib.suppress(GpuhopError):
            results.append(ask())

    def wait() -> Result:
        thread.join()
        if not results:
            results.append(ask())
        return results[0]

    thread = threading.Thread(target=run, daemon=True)  # Ctrl-C must not wait for it.
    thread.start()
    return wait
