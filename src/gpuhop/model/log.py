"""Code below `ui/` tells the user things through `log`, and `ui/log_handler.py` prints them.

This is not `logging`, which the user's program may have disabled, since some messages warn of lost files and of bills.
"""

from collections.abc import Callable


class Log:
    """A log passes each message to its handler, with a prefix for its level."""

    def __init__(self) -> None:
        self.handler: Callable[[str], None] = lambda message: None

    def info(self, message: str) -> None:
        self.handler(message)

    def warning(self, message: str) -> None:
        self.handler(f"warning: {message}")

    def error(self, message: str) -> None:
        self.handler(f"error: {message}")

    def critical(self, message: str) -> None:
        self.handler(f"WARNING: {message}")


log = Log()
