"""A backend gets the runner started on one kind of target, and reports what became of it."""

from ..formats.errors import GpuhopError
from ..model.target import Target
from ..transport.local import LocalTransport
from .base import Backend
from .box import BoxBackend


def connect(target: Target) -> Backend:
    if target.kind != "local":
        raise GpuhopError(f"this gpuhop does not know targets of kind '{target.kind}'. Upgrade it")
    return BoxBackend(target, LocalTransport(target.settings["root"]))
