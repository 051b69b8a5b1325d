"""Each start lists the files that a batch script's --output and --error have named, so that they can be fetched."""

import os
from typing import Iterator, NamedTuple

from ..system import files
from . import paths, starts, workspace
from .spec import Job


class ScriptOutput(NamedTuple):
    """This is one such file."""

    name: str  # What it is called on the client.
    path: str  # Relative to the job folder if it lies within that, and otherwise absolute.


def record(folder: str, job: Job, start: str, path: str) -> None:
    """Add a file, given by its absolute path, to a start's list."""
    path, real_folder = os.path.realpath(path), os.path.realpath(folder)
    tops = (os.path.realpath(workspace.workdir(folder, job)), f"{real_folder}/{paths.CODE}", real_folder, "/")
    top = next(top for top in tops if path.startswith(top.rstrip("/") + "/"))
    stored = os.path.relpath(path, real_folder) if path.startswith(f"{real_folder}/") else path
    with open(f"{folder}/{paths.script_output(start)}", "ab") as file:
        file.write(files.dumps([os.path.relpath(path, top), stored]))


def listed(folder: str) -> Iterator[ScriptOutput]:
    """Yield the files of all starts."""
    for start in starts.list_starts(folder):
        try:
            lines = files.read_bytes(f"{folder}/{paths.script_output(start)}").split(b"\n")[:-1]
        except FileNotFoundError:
            continue
        yield from (ScriptOutput(*files.loads(line)) for line in lines)
