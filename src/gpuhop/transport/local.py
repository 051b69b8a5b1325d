"""This machine: a call is a call."""

import os
from collections.abc import Callable

from ..formats.files import write_atomically
from . import Arguments, Result, bundle


class LocalTransport:
    is_local = True

    def __init__(self, root: str) -> None:
        self._root = os.path.abspath(os.path.expanduser(os.path.expandvars(root)))

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(*args, **kwargs)

    def root(self) -> str:
        return self._root

    def runner(self) -> str:
        path = f"{self._root}/runners/{bundle.file_name()}"
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, bundle.build())
        return path
