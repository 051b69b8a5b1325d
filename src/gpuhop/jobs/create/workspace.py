"""These functions decide where a job's tasks start, and which of the project's files go with them."""

import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...backends.base import Backend
from ...config import paths
from ...model.options import Options
from ...model.target import Target
from ...remote.system.errors import GpuhopError

if TYPE_CHECKING:
    from .snapshot import Snapshot


class Workspace(NamedTuple):
    """A `Workspace` is a job's working folder, its snapshot if it has one, and its inputs on the target."""

    workdir: str  # Relative to the snapshot, or absolute.
    snapshot: "Snapshot | None"
    inputs: list[str]


def choose(backend: Backend, options: Options, arguments: Sequence[str], warn: Callable[[str], None]) -> Workspace:
    """Return the job's workspace: the live folder, or a snapshot of the project.

    `arguments` are those of the first commands, which are searched for files that the snapshot leaves out.
    """
    target, must_exist = backend.target, "prepare" not in options
    wants_copy = options.get("snapshot") or options.get("task-dirs")
    if wants_copy and options.get("in-place"):
        raise GpuhopError("--in-place uses the live folder, so it cannot go with --snapshot or --task-dirs")
    typed: str = options.get("workdir", ".")
    data: list[str] = options.get("data", [])
    if options.get("in-place") or (backend.kind.is_local and not wants_copy):
        return _live(backend, typed, data, "image" in options, must_exist)
    from . import snapshot

    is_elsewhere = typed.startswith(("/", "~", "$")) and not backend.kind.is_local
    here = os.path.realpath("." if is_elsewhere else os.path.expanduser(typed))
    if not os.path.isdir(here):
        raise GpuhopError(f"the working folder {here} does not exist")
    root = paths.project_root(here)
    if is_elsewhere and options.get("task-dirs"):
        raise GpuhopError("with --task-dirs, --workdir must be a folder of the project")
    inside = os.path.relpath(here, root)
    links, inputs = _link_data(backend, root, inside, data, must_exist)
    taken = snapshot.take(root, links, target.settings.get("max_snapshot", snapshot.DEFAULT_LIMIT))
    for path in snapshot.left_out(taken, inside, arguments):
        warn(f"the command names {path}, which is left out of the snapshot. If it is an input, add --data {path}")
    outside_links = [path for path, to in taken.manifest["links"].items() if to.startswith("/") and path not in links]
    if outside_links and not is_here(backend):
        warn(
            f"{outside_links[0]} links out of the project, so it may lead nowhere on {target.name}. "
            "Name inputs with --data"
        )
    if is_elsewhere:
        return Workspace(_live(backend, typed, [], "image" in options, must_exist).workdir, taken, inputs)
    return Workspace(inside, taken, inputs)


def for_smoke(
    backend: Backend, options: Options, own: Workspace, arguments: Sequence[str], warn: Callable[[str], None]
) -> Workspace:
    """Return the workspace of the smoke stage.

    It is a snapshot even if the job uses the live folder, so that the job does not load the smoke stage's checkpoint.
    """
    if not own.snapshot and not options.get("in-place"):
        return choose(backend, {**options, "snapshot": True}, arguments, warn)
    if os.path.isabs(own.workdir):
        warn(f"the smoke stage runs in {own.workdir} too, so what it writes there is not kept apart")
    return own


def data_paths(backend: Backend, typed: list[str]) -> list[str]:
    """Return where on the target a job that is started here would find those --data paths."""
    here = os.path.realpath(".")
    root = paths.project_root(here)
    return _link_data(backend, root, os.path.relpath(here, root), typed, must_exist=False)[1]


def in_data_folder(backend: Backend, typed: str) -> str:
    """Return the path on the target that --data means by a relative path. Unlike --data, accept the project's root."""
    here = os.path.realpath(".")
    root = paths.project_root(here)
    relative = os.path.relpath(os.path.join(here, typed), root)
    if relative.partition("/")[0] == "..":
        raise GpuhopError(f"{typed} is not within the project. Give its absolute path on {backend.target.name}")
    if relative != ".":
        return data_paths(backend, [typed])[0]
    return root if backend.kind.is_local else _data_folder(backend, root)


def is_here(backend: Backend) -> bool:
    """Tell whether the job sees this machine's files."""
    return backend.transport.is_local and not backend.kind.runs_pods


def _live(backend: Backend, typed: str, data: list[str], has_image: bool, must_exist: bool) -> Workspace:
    """Return a workspace that uses a folder on the target as it is, with no snapshot."""
    target = backend.target
    if not is_here(backend) and typed == ".":
        typed = os.getcwd()
    ((workdir, exists),) = backend.locate([typed], None)
    if not exists and not has_image:  # With one, it may be a folder of the image.
        raise GpuhopError(f"the working folder {workdir} does not exist on {target.name}. Choose one with --workdir")
    inputs = backend.locate(data, workdir) if data else []
    for path, exists in inputs:
        if must_exist and not exists:
            raise GpuhopError(f"--data: {path} does not exist on {target.name}")
    return Workspace(workdir, None, [path for path, _ in inputs])


def _link_data(
    backend: Backend, root: str, inside: str, data: list[str], must_exist: bool
) -> tuple[dict[str, str], list[str]]:
    """Return the links that the snapshot gets for --data, and the paths of all the inputs on the target."""
    target = backend.target
    links, inputs = {}, []
    for typed in data:
        relative = os.path.normpath(os.path.join(inside, typed))
        if typed.startswith(("/", "~", "$")):
            ((path, exists),) = backend.locate([typed], None)
            relative = os.path.relpath(path, root) if is_here(backend) and path.startswith(f"{root}/") else ""
        elif relative == "." or relative.startswith("../"):
            raise GpuhopError(f"--data {typed} is not within the project. Give its absolute path on {target.name}")
        else:
            is_local = backend.kind.is_local or (is_here(backend) and os.path.exists(f"{root}/{relative}"))
            ((path, exists),) = backend.locate([relative], root if is_local else _data_folder(backend, root))
        if must_exist and not exists:
            raise GpuhopError(f"--data: {path} does not exist on {target.name}.{_copy_advice(target, typed, path)}")
        if relative:
            links[relative] = path
        inputs.append(path)
    return links, inputs


def _data_folder(backend: Backend, root: str) -> str:
    """Return the project's data folder on the target. The hash tells apart projects of one name."""
    import hashlib

    name = re.sub(r"[^\w.-]", "_", os.path.basename(root))
    return f"{backend.storage_root()}/data/{name}-{hashlib.sha256(os.fsencode(root)).hexdigest()[:8]}"


def _copy_advice(target: Target, typed: str, path: str) -> str:
    """Return advice on copying a missing input to the target, or "" if it is not on this machine either."""
    import shlex

    if not os.path.exists(typed):
        return ""
    source = f"./{typed}" if typed.startswith("-") or ":" in typed.partition("/")[0] else typed
    there = path if typed.startswith("/") else os.path.normpath(typed)
    return f" To copy it there:\n  {shlex.join(['gpuhop', 'cp', source, f'{target.name}:{there}'])}"
