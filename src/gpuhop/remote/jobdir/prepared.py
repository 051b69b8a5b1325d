"""These functions manage the data that `--prepare` fills, and the stamp file that says which command filled it."""

import contextlib
import hashlib
import os
import shutil
from typing import Dict, List

from ..checks import data, findings
from ..system import files
from ..system.causes import Cause
from ..system.errors import JobError
from . import paths, starts, workspace
from .spec import Job, Settings


def is_current(folder: str, inputs: List[str], settings: Settings) -> bool:
    """Tell whether this command filled these paths, its files still have their sizes, and they pass the checks."""
    stamp = starts.read_optional(_stamp(folder, inputs)) if inputs else None
    try:
        if stamp is None or stamp["command"] != settings.prepare:
            return False
        is_same = all(os.path.getsize(path) == size for path, size in stamp["files"].items())
    except OSError:
        return False
    return is_same and not findings.errors(faults(inputs, settings), settings.allow)


def faults(inputs: List[str], settings: Settings) -> List[findings.Finding]:
    """Return the findings of the data checks, or none if checks are off."""
    return data.check(inputs) if settings.check else []


def begin_filling(folder: str, job: Job) -> None:
    """Remove the stamp, and make the `--data` paths ready for the command to fill.

    A missing path with no suffix is made as a folder. Any other is left for the command to make.
    """
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_stamp(folder, list(job.inputs)))
    for path in (path for path in job.inputs if not os.path.exists(path)):
        os.makedirs(os.path.dirname(path) if os.path.splitext(path)[1] else path, exist_ok=True)
    for link, path in _links(folder, job).items():
        if os.path.islink(link) and not os.path.exists(path):
            os.unlink(link)


def finish_filling(folder: str, job: Job, command: str) -> None:
    """Check that the command has filled every `--data` path, and write the stamp."""
    for link, path in _links(folder, job).items():
        if os.path.lexists(link) and os.path.realpath(link) != os.path.realpath(path):
            _move(link, path)
    sizes: Dict[str, int] = {}
    for path in job.inputs:
        found = [f"{top}/{name}" for top, _, names in os.walk(path) for name in names] or [path]
        filled = {each: os.path.getsize(each) for each in found if os.path.isfile(each)}
        if not any(filled.values()):
            raise JobError(f"the command exited 0, but left nothing in --data {path}", Cause.MISSING_DATA)
        sizes.update(filled)
    stamp = _stamp(folder, list(job.inputs))
    os.makedirs(os.path.dirname(stamp), exist_ok=True)
    files.write_atomically(stamp, files.pack({"command": command, "files": sizes}))


def _links(folder: str, job: Job) -> Dict[str, str]:
    """Return the snapshot's links to `--data` paths, each with its target."""
    links = files.read_json(f"{folder}/{paths.MANIFEST}")["links"] if job.snapshot else {}
    return {f"{folder}/{paths.CODE}/{name}": path for name, path in links.items() if path in job.inputs}


def _move(source: str, destination: str) -> None:
    """Move what the command made in place of a link to the link's target, and merge folders."""
    if os.path.isdir(source) and not os.path.islink(source) and os.path.isdir(destination):
        for name in os.listdir(source):
            _move(f"{source}/{name}", f"{destination}/{name}")
        return
    if os.path.isdir(destination):
        os.rmdir(destination)  # It was taken for a folder, and is a file.
    shutil.move(source, destination)


def _stamp(folder: str, inputs: List[str]) -> str:
    return f"{workspace.root(folder)}/prepared/{hashlib.sha256(files.dumps(sorted(inputs))).hexdigest()[:16]}.json"
