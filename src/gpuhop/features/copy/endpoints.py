"""This module resolves the two ends of a copy, from what was typed to a machine, a path and a way to connect."""

import os
from collections.abc import Callable
from typing import NamedTuple

from ... import backends
from ...backends.base import Access
from ...jobs.create import workspace
from ...model.target import Target
from ...remote.system.errors import GpuhopError


class End(NamedTuple):
    """An `End` is the source or the destination of a copy."""

    target: Target | None  # None for a plain path of this machine.
    access: Access
    path: str  # Absolute, unless it `expands`.
    expands: bool  # Its ~ and variables are for that machine to expand.
    last_component: str  # The path's last component as typed: "" after a final slash.

    @property
    def place(self) -> str:
        """Return the target's name, or "" for a plain path of this machine."""
        return self.target.name if self.target else ""

    def show(self, path: str) -> str:
        """Return a path at this end as the user would type it."""
        return f"{self.place}:{path}" if self.target else path


def find(typed: str, is_written: bool, warn: Callable[[str], None]) -> End:
    """Resolve PATH or TARGET:PATH. Refuse what can be refused before anything is rented."""
    if not typed:
        raise GpuhopError("a path is empty. The current folder is `.`")
    name, colon, path = typed.partition(":")
    if not colon or not name or "/" in name:
        return _local_end(typed)
    known = backends.load_config(warn)
    if name not in known.targets and os.path.lexists(typed):
        return _local_end(typed)
    try:
        target = known.target(name)
    except GpuhopError as error:
        raise GpuhopError(f"{error}. For a file here with a colon in its name, write ./{typed}") from None
    backend = backends.connect(target)
    is_relative = not path.startswith(("/", "~", "$"))
    if not path:
        last_component = "."
    elif path == "~" and is_written:
        last_component = ""
    else:
        last_component = path.rpartition("/")[2]
    if is_relative:
        path = workspace.in_data_folder(backend, path)
    expands = not is_relative and not backend.kind.is_mirrored
    return End(target, backend.access(path, is_written), path, expands, last_component)


def _local_end(typed: str) -> End:
    from ...transport.local import LocalTransport

    path = os.path.abspath(typed if os.path.lexists(typed) else os.path.expanduser(typed))
    return End(None, Access.through(LocalTransport("/", None)), path, False, typed.rpartition("/")[2])
