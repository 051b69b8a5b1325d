"""A backend starts the runner on one kind of target, and reports the state of its jobs."""

import importlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..model.target import Target
from . import kinds

if TYPE_CHECKING:
    from ..config.load import Config
    from ..transport import Transport
    from .base import Backend

_connected: dict[str, "Backend"] = {}
open_transports: dict[str, "Transport"] = {}


def connect(target: Target) -> "Backend":
    """Return the target's backend. There is one for each target, so that its jobs share a connection."""
    if repr(target) not in _connected:
        _connected[repr(target)] = load_class(kinds.of(target).backend, __name__)(target)
    return _connected[repr(target)]


def disconnect_all() -> None:
    _connected.clear()
    open_transports.clear()


def load_config(warn: Callable[[str], None] = lambda problem: None) -> "Config":
    """Read the user's config and that of the project in the working folder, with the kinds of the registry."""
    from ..config.load import load

    return load(os.getcwd(), kinds.KINDS, warn)


def load_class(name: str, package: str) -> Any:
    """Import a class that the registry names as MODULE:CLASS."""
    module, _, class_name = name.partition(":")
    return getattr(importlib.import_module(f".{module}", package), class_name)
