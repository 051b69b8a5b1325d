"""This module ends the rented machines of this user's jobs that have not ended themselves."""

import contextlib

from .. import backends
from ..config.paths import rentals_folder
from ..model.log import log
from ..model.target import Target
from ..remote.system import files
from ..remote.system.errors import GpuhopError


def end_all() -> None:
    """End the leftover machines of every target that has a rental file. Warn of a target that cannot be asked."""
    by_target: dict[str, tuple[Target, list[str]]] = {}
    for name in files.list_folder(rentals_folder()):
        with contextlib.suppress(GpuhopError, OSError):
            rental = files.read_json(f"{rentals_folder()}/{name}")
            target = files.known_fields(Target, rental["target"])
            by_target.setdefault(repr(target), (target, []))[1].append(rental["name"])
    for target, names in by_target.values():
        try:
            backends.connect(target).end_leftovers(names)
        except (GpuhopError, OSError) as error:
            log.warning(f"cannot tell whether a pod on {target.name} is still billing: {error}")
