"""A named place to run jobs, and the settings that each kind takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import units


class Target(NamedTuple):
    name: str
    kind: str
    settings: dict[str, Any]


class Setting(NamedTuple):
    name: str
    kinds: tuple[str, ...]
    help: str
    parse: Callable[[str], Any] = str
    repeats: bool = False


KINDS = ("local",)

SETTINGS = {
    setting.name: setting
    for setting in (
        Setting("root", KINDS, "The folder for job folders and caches."),
        Setting("python", KINDS, "The Python, 3.6 or later, that runs the runner."),
        Setting("setup", KINDS, "Bash to run before each job's own --setup.", repeats=True),
        Setting("max_snapshot", KINDS, "The largest snapshot to accept. The default is 200M.", units.size),
    )
}
