"""What a backend has to tell the user while it works. The command line listens."""

from collections.abc import Callable

listeners: list[Callable[[str], None]] = []


def say(message: str) -> None:
    for listener in listeners:
        listener(message)
