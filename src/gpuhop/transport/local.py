"""This machine: a call is a call."""

import os
import sys
from collections.abc import Callable

from ..formats.files import write_atomically
from ..host import login
from . import Arguments, Result, bundle


class LocalTransport:
    is_local = True

    def __init__(self, root: str, python: str | None) -> None:
        self._python = python
        self._root = login.expand(root)

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(*args, **kwargs)

    def warm_up(self) -> None:
        pass

    def root(self) -> str:
        return self._root

    def python(self) -> str:
        """Not the link in a virtual environment, which may not last as long as a job."""
        return self._python or os.path.realpath(sys.executable)

    def runner(self) -> str:
        path = f"{self._root}/runners/{bundle.file_name()}"
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            write_atomically(path, bundle.build())
        return path
