"""A queued shard's secrets wait in a private file of the job folder, until the shard has ended."""

import contextlib
import os
from typing import Dict

from ..system import files, wire
from ..system.errors import GpuhopError
from . import paths


def store(folder: str, submission: int, shard: int, values: Dict[str, str]) -> None:
    if values:
        files.write_atomically(_path(folder, submission, shard), files.pack({"secrets": values}), mode=0o600)


def are_stored(folder: str, submission: int, shard: int) -> bool:
    return os.path.exists(_path(folder, submission, shard))


def load(folder: str, submission: int, shard: int) -> None:
    """Put the secrets into this process's environment."""
    try:
        os.environ.update(files.read_json(_path(folder, submission, shard))["secrets"])
    except FileNotFoundError:
        raise GpuhopError("its secrets are gone. `gpuhop resume` sends them again") from None


@wire.endpoint
def remove(folder: str, submission: int, shard: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_path(folder, submission, shard))


def _path(folder: str, submission: int, shard: int) -> str:
    return f"{folder}/{paths.secrets(submission, shard)}"
