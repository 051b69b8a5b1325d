"""These functions find the files that a job wrote, and track which of them have been fetched."""

import contextlib
import glob
import os
import stat
from typing import Any, Collection, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

from ..system import files, wire
from . import calls, changes, paths, script_output, workspace
from .spec import Job, read_job

_TASKS_AT_ONCE = 2000
_FILES_PER_PAGE = 20000


class Version(NamedTuple):
    """A version tells one state of a file from another."""

    size: int
    modified: int  # In nanoseconds.


class Output(NamedTuple):
    """An output is a file that a job wrote."""

    path: str
    version: Version
    mode: int


class Outputs(NamedTuple):
    """This is the result of a search for a job's outputs."""

    files: Dict[str, Output]  # By the name that each gets on the client.
    unmatched: List[str]  # The patterns that matched nothing.
    skipped: List[str]  # Links to folders, or out of the job.


@wire.endpoint
def find_in_pages(folder: str, globs: Optional[List[str]], is_mirror: bool) -> Iterator[Outputs]:
    """Yield what `find` finds for all tasks, apart from the results of a `map`. Only the last page has `unmatched`."""
    total = changes.total(folder, read_job(folder))
    page, unmatched = Outputs({}, [], []), None
    for first in range(0, total, _TASKS_AT_ONCE):
        found = find(folder, globs, first, min(first + _TASKS_AT_ONCE, total), is_mirror)
        unmatched = [pattern for pattern in found.unmatched if unmatched is None or pattern in unmatched]
        page.files.update(
            {name: output for name, output in found.files.items() if not name.endswith(calls.RESULT_SUFFIX)}
        )
        page.skipped.extend(found.skipped)
        if len(page.files) >= _FILES_PER_PAGE:
            yield page
            page = Outputs({}, [], [])
    yield page._replace(unmatched=unmatched or [])


def find(
    folder: str, globs: Optional[List[str]], first: int, stop: int, is_mirror: bool = False, with_results: bool = False
) -> Outputs:
    """Find the files that match the globs or, with none, those that the job keeps.

    It covers the folders of tasks `first` to `stop`, and with task 0 those that all tasks share. `with_results`
    counts the results of calls among the kept files.
    """
    job = read_job(folder)
    workdir = _mirrored_workdir(folder, job) if is_mirror else workspace.workdir(folder, job)
    found = _Found([os.path.realpath(folder), os.path.realpath(workdir)])
    # Where to look, and what to put before the name of what is found there.
    places = [(workdir, "")] if first == 0 and not job.task_dirs else []
    for task in range(first, stop):
        out, copy = f"{paths.OUT}/{task}", f"{paths.WORK}/{task}"
        if job.task_dirs:
            places.append((os.path.normpath(f"{folder}/{copy}/{job.workdir}"), f"{copy}/"))
        if _has_entries(f"{folder}/{out}"):
            if globs is None:
                found.add(f"{folder}/{out}", out)
            else:
                places.append((f"{folder}/{out}", f"{out}/"))
    if with_results and globs is None:
        found.add(f"{folder}/{paths.RESULTS}", paths.RESULTS)
    if job.keeps_edits and globs is None:
        for path, info in written(folder):
            if path.startswith(f"{paths.CODE}/") and stat.S_ISREG(info.st_mode):
                found.add(f"{folder}/{path}", path.partition("/")[2])
    if job.script and globs is None and first == 0:
        for name, path in script_output.listed(folder):
            is_outside = is_mirror and os.path.isabs(path)
            found.add_own(f"{folder}/{paths.CODE}/{name}" if is_outside else os.path.join(folder, path), name)
    unmatched = []
    patterns = job.keep if globs is None else globs
    for pattern in patterns:
        names_our_folder = globs and first == 0 and pattern.split("/")[0] in (paths.OUT, paths.WORK, paths.LOGS)
        searched = [*places, (folder, "")] if names_our_folder else places
        matches = [
            found.add(os.path.normpath(path), os.path.normpath(prefix + os.path.relpath(path, base)))
            for base, prefix in searched
            for path in glob.iglob(f"{glob.escape(base)}/{pattern}", recursive=True)
        ]
        if not any(matches):
            unmatched.append(pattern)
    if not job.snapshot and not any(paths.DOWNLOADS in pattern for pattern in patterns):
        # A live folder may be the one that the client downloads into.
        found.files = {name: each for name, each in found.files.items() if paths.DOWNLOADS not in name.split("/")}
    # Every W&B run leaves links, to its own folder and to its cache.
    return Outputs(found.files, unmatched, sorted(name for name in found.skipped if "/wandb/" not in name))


@wire.endpoint
def kept(folder: str, globs: Optional[List[str]] = None) -> Dict[str, Output]:
    """Return the files that `find` finds for all tasks, keyed by their paths in a mirror of the job folder."""
    found = {}
    for name, entry in find(folder, globs, 0, changes.total(folder, read_job(folder)), with_results=True).files.items():
        is_inside = entry.path.startswith(f"{folder}/")
        found[os.path.relpath(entry.path, folder) if is_inside else f"{paths.CODE}/{name}"] = entry
    return found


@wire.endpoint
def of_tasks(folder: str, tasks: List[int]) -> List[Dict[str, Output]]:
    """Return the files in the output folder of each of those tasks, by their names within it."""
    found = []
    for task in tasks:
        of_task = _Found([os.path.realpath(folder)])
        of_task.add(f"{folder}/{paths.OUT}/{task}", ".")
        found.append(of_task.files)
    return found


def has_others(folder: str, names: Collection[str]) -> bool:
    """Tell whether the job wrote any regular file besides those named."""
    return any(path not in names and stat.S_ISREG(info.st_mode) for path, info in written(folder))


def _mirrored_workdir(folder: str, job: Job) -> str:
    """Return the working folder within a mirror. One outside the pod's job folder is mirrored as the snapshot."""
    return f"{folder}/{paths.CODE}" if os.path.isabs(job.workdir) else workspace.workdir(folder, job)


class _Found:
    """This collects output files, and skips whatever lies outside the folders in `bounds`."""

    def __init__(self, bounds: List[str]) -> None:
        self._bounds = tuple(f"{bound}/" for bound in bounds)
        self.files: Dict[str, Output] = {}
        self.skipped: Set[str] = set()

    def add(self, path: str, name: str) -> bool:
        """Add a file or a whole folder, and tell whether any file was added.

        A link is followed to a file of the job's, and to nothing else.
        """
        if not f"{os.path.realpath(path)}/".startswith(self._bounds):
            self.skipped.add(name)
            return False
        if os.path.isdir(path):
            inner = [(f"{path}/{each}", os.path.normpath(f"{name}/{each}")) for each, _ in _walk(path)]
            self.skipped.update(name for path, name in inner if os.path.isdir(path))
            return any([self.add(*pair) for pair in inner if not os.path.isdir(pair[0])])  # noqa: C419
        try:
            info = os.stat(path)
        except FileNotFoundError:
            return False
        if not stat.S_ISREG(info.st_mode):
            return False
        if name in self.files and self.files[name].path != path:  # The job has an out/ of its own, with the same names.
            name = f"{paths.CODE}/{name}"
        self.files[name] = Output(path, version_of(info), info.st_mode & 0o777)
        return True

    def add_own(self, path: str, name: str) -> None:
        """Add a file that the runner has written, wherever it lies, unless a link has taken its place."""
        with contextlib.suppress(OSError):
            info = os.lstat(path)
            if stat.S_ISREG(info.st_mode):
                self.files[name] = Output(path, version_of(info), info.st_mode & 0o777)


@wire.endpoint
def record_fetched(folder: str, fetched: List[Tuple[str, Version]]) -> None:
    """Append those versions of files to the job's record of what has been fetched."""
    with contextlib.suppress(OSError), open(f"{folder}/{paths.FETCHED}", "ab") as file:
        file.write(b"\n" + files.dumps(fetched))


@wire.endpoint
def record_results_fetched(folder: str) -> None:
    """Record that a client has received the results of all the job's calls."""
    results = f"{folder}/{paths.RESULTS}"
    record_fetched(folder, [(f"{results}/{name}", version_of(info)) for name, info in _walk(results)])


@wire.endpoint
def has_unfetched(folder: str) -> bool:
    """Tell whether the job wrote any file that has not been fetched in its present version."""
    fetched = _fetched(folder)
    present = ((f"{folder}/{path}", *version_of(info)) for path, info in written(folder) if stat.S_ISREG(info.st_mode))
    return any(entry not in fetched for entry in present)


@wire.endpoint
def unfetched_in_workdir(folder: str, most: int) -> List[str]:
    """Return some files and folders of a snapshot's working folder in which the job wrote what has not been fetched."""
    fetched, workdir = _fetched(folder), workspace.workdir(folder, read_job(folder))
    names: Set[str] = set()
    for path, info in written(folder):
        path = f"{folder}/{path}"
        if stat.S_ISREG(info.st_mode) and path.startswith(f"{workdir}/") and (path, *version_of(info)) not in fetched:
            names.add(os.path.relpath(path, workdir).partition("/")[0])
        if len(names) == most:
            break
    return sorted(names)


@wire.endpoint
def fetched_versions(folder: str, wanted: List[str]) -> Dict[str, List[Version]]:
    """Return the versions in which each of these files has been fetched."""
    versions: Dict[str, List[Version]] = {path: [] for path in wanted}
    for path, *version in _fetched(folder):
        if path in versions:
            versions[path].append(Version(*version))
    return versions


def unlink_fetched(folder: str) -> None:
    """Give the job its own copy of each file that an earlier release fetched as a hard link."""
    for path in {os.path.realpath(entry[0]) for entry in _fetched(folder)}:
        if path.startswith(os.path.realpath(folder) + "/") and os.path.isfile(path) and os.stat(path).st_nlink > 1:
            import shutil

            os.replace(shutil.copy2(path, f"{folder}/.copy"), path)


def _fetched(folder: str) -> Set[Tuple[Any, ...]]:
    """Return the path, size and modification time of every file that has been fetched."""
    fetched: Set[Tuple[Any, ...]] = set()
    with contextlib.suppress(FileNotFoundError):
        for line in files.read_bytes(f"{folder}/{paths.FETCHED}").splitlines():
            with contextlib.suppress(ValueError, TypeError):
                fetched.update((path, *version) for path, version in files.loads(line))
    return fetched


def written(folder: str) -> Iterator[Tuple[str, os.stat_result]]:
    """Yield each file that the job created or changed, by its path in the job folder."""
    yield from ((f"{paths.OUT}/{path}", info) for path, info in _walk(f"{folder}/{paths.OUT}"))
    if not os.path.exists(f"{folder}/{paths.MANIFEST}"):
        return
    manifest = files.read_json(f"{folder}/{paths.MANIFEST}")
    for copy in [paths.CODE] + [f"{paths.WORK}/{task}" for task in _numbered(f"{folder}/{paths.WORK}")]:
        for path, info in _walk(f"{folder}/{copy}"):
            sent = manifest["files"].get(path)
            if path not in manifest["links"] and not (sent and (sent[1], sent[3]) == (info.st_size, info.st_mtime)):
                yield f"{copy}/{path}", info


def _walk(top: str, inside: str = "") -> Iterator[Tuple[str, os.stat_result]]:
    """Yield the files and links under a folder. Skip what can be made again: bytecode and virtual environments."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        for entry in list(os.scandir(f"{top}/{inside}")):
            if not entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    yield inside + entry.name, entry.stat(follow_symlinks=False)
            elif entry.name != "__pycache__" and not os.path.exists(f"{entry.path}/pyvenv.cfg"):
                yield from _walk(top, f"{inside}{entry.name}/")


def _has_entries(folder: str) -> bool:
    try:
        return bool(os.listdir(folder))
    except OSError:
        return False


def _numbered(folder: str) -> Sequence[str]:
    return sorted((name for name in files.list_folder(folder) if name.isdigit()), key=int)


def version_of(info: os.stat_result) -> Version:
    return Version(info.st_size, info.st_mtime_ns)
