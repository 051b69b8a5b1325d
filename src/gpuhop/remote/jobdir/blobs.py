"""A blob is the content of a snapshot's file. Blobs are stored by hash, and shared by all jobs under one root."""

import contextlib
import hashlib
import os

from ..system import files
from ..system.errors import GpuhopError


def folder(job_folder: str) -> str:
    """Return the folder of the blob store that a job uses."""
    return f"{os.path.dirname(os.path.dirname(job_folder))}/blobs"


def digest_of(path: str) -> str:
    digest = hashlib.sha256()
    for chunk in files.read_chunks(path):
        digest.update(chunk)
    return digest.hexdigest()[:32]


def is_sound(job_folder: str, digest: str) -> bool:
    """Tell whether the store has that content. Blobs are not synced, so a power cut can leave one damaged."""
    try:
        return digest_of(f"{folder(job_folder)}/{digest}") == digest
    except FileNotFoundError:
        return False


def copy(job_folder: str, digest: str, destination: str, name: str) -> None:
    """Copy a blob, and refuse one that is damaged. `name` is its file's path in the project."""
    check = hashlib.sha256()
    with open(destination, "wb") as file, contextlib.suppress(FileNotFoundError):
        for chunk in files.read_chunks(f"{folder(job_folder)}/{digest}"):
            check.update(chunk)
            file.write(chunk)
    if check.hexdigest()[:32] != digest:
        raise GpuhopError(
            f"the stored copy of {name} is damaged or gone ({folder(job_folder)}/{digest}). "
            "Submit the job again, which sends it afresh"
        )
