"""A rental file exists from before an instance is asked for until it is certainly gone, so that none is forgotten."""

import contextlib
import os
import time
from typing import NamedTuple

from ...config.paths import home, rentals_folder
from ...model.target import Target
from ...remote.system import files, processes
from ...remote.system.files import Json


class Rental(NamedTuple):
    """This is the content of a rental file. The fields are keys on disk."""

    name: str
    target: Json
    folder: str | None  # The mirror of its job. None for a storage pod.
    renter: Json  # The process that asked for it.
    time: float
    is_unclear: bool = True  # Whether an instance of this name may still appear.


def find(name: str) -> Rental | None:
    """Return the rental with this name, or None if it has no file."""
    with contextlib.suppress(FileNotFoundError):
        return files.known_fields(Rental, files.read_json(_path(name)))
    return None


def open_rental(name: str, target: Target, folder: str | None) -> None:
    """Write the rental file for an instance that is about to be requested."""
    _save(Rental(name, target._asdict(), folder, processes.identity(), time.time()))


def mark_answered(name: str) -> None:
    """Record that the provider has answered every request for this name."""
    if rental := find(name):
        _save(rental._replace(is_unclear=False))


def close_rental(name: str, even_if_unclear: bool = False) -> None:
    """Delete the rental file and the host key, unless a request is still unconfirmed."""
    rental = find(name)
    if rental and (even_if_unclear or not rental.is_unclear):
        for path in (_path(name), known_hosts(name)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def known_hosts(name: str) -> str:
    """Return the file that holds the instance's SSH host key."""
    return f"{home()}/ssh/{name}.known"


def _path(name: str) -> str:
    return f"{rentals_folder()}/{name}.json"


def _save(rental: Rental) -> None:
    os.makedirs(rentals_folder(), exist_ok=True)
    files.write_atomically(_path(rental.name), files.pack(rental._asdict()))
