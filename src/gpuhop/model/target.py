"""A target is a named place to run jobs. Its kind says what it can do, and which settings it takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .capabilities import Can

DEFAULT_ROOT = "~/.gpuhop"


class Target(NamedTuple):
    """A `Target` is one section [targets.NAME] of the config, or the built-in `local`."""

    name: str
    kind: str  # A key of `backends.kinds.KINDS`. Outside `backends/`, ask `kinds.of(target)` what you need to know.
    settings: dict[str, Any]


class Setting(NamedTuple):
    """A setting is a key of a target in the config, and a flag of `target add`."""

    name: str
    help: str
    parse: Callable[[str], Any] = str
    repeats: bool = False
    flag: str | None = None  # Its flag, where that of its own name means something else to another command.


class Kind(NamedTuple):
    """A kind is one entry of the registry in `backends/kinds.py`."""

    backend: str  # MODULE:CLASS, under `backends/`.
    settings: tuple[Setting, ...]
    capabilities: frozenset[Can]  # The options that it supports.
    required: tuple[str, ...] = ()  # The settings that a target must have.
    id_label: str | None = None  # What `status` calls the native id. None hides it.
    scheduler: str | None = None  # For `BatchBackend`: a module of `remote/schedulers/`.
    provider: str | None = None  # For `CloudBackend`: MODULE:CLASS, under `backends/cloud/`.
    is_local: bool = False  # Jobs run on this machine, in the live folder.
    runs_pods: bool = False  # The service runs the image, and paths are as a pod sees them.
    is_mirrored: bool = False  # The client cannot see the target's files, and keeps a mirror of each job folder.
    without_root: str | None = None  # The kind that does the work for a target that has no `root`.
    tested_on: str = "a fake"  # For the manual's table.

    @property
    def has_queue(self) -> bool:
        """Tell whether a job requests its resources, instead of taking what a machine has free."""
        return Can.RESOURCES in self.capabilities

    @property
    def charges(self) -> bool:
        return Can.PAID in self.capabilities
