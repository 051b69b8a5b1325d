"""This module guesses, once a sweep has ended, whether its tasks have overwritten each other's files."""

import collections
import contextlib
import itertools
import os
import re
from typing import List, NamedTuple, Optional, Sequence, Set, Tuple

from ...checks.entry_points import Entry
from ...jobdir.spec import Job, Settings
from ...system import formatting

MOST_TASKS = 2000

_RESULT = re.compile(r"\.(ckpt|pt|pth|safetensors|bin|h5|keras|msgpack|npz|npy|pkl|pickle|joblib|onnx|json)$")
_BESIDE_A_CHECKPOINT = re.compile(r"optimizer|scheduler|scaler|rng_state|training_args")
_OUTPUT_FOLDER = re.compile(r"out|check|ckpt|result|run|log|model|save|weight|exp|version", re.IGNORECASE)
_OTHER_FOLDER = re.compile(r"\.|__pycache__$|gpuhop-out$|wandb$|node_modules$|.*(data|cache|env)", re.IGNORECASE)
_MOST_ENTRIES = 2000
_MOST_DEPTH = 5
_CLOCK_TICK_SECONDS = 0.01  # A file gets the time of the last tick.


class Success(NamedTuple):
    """This is when a task that has succeeded began and ended."""

    began: float
    ended: float


def is_wanted(job: Job, settings: Settings) -> bool:
    """Tell whether the job's tasks run one program in one folder, and the check is not turned off."""
    runs_one_program = "argv" in job.tasks or any(Entry(*entry).is_certain for entry in settings.entries)
    return runs_one_program and not job.task_dirs and settings.check and "shared-output" not in settings.allow


def warning(workdir: str, inputs: Sequence[str], tasks: Sequence[Success]) -> Optional[str]:
    """Return a warning if the working folder has fewer new results than tasks, or none of the first task to end.

    A file counts as evidence only if it was still written once the last task had begun, which a cache is not.
    """
    if len(tasks) < 2:
        return None
    first, last = min(task.began for task in tasks), max(task.began for task in tasks)
    written = _new_results(workdir, set(map(os.path.realpath, inputs)), first - _CLOCK_TICK_SECONDS)
    written = [each for each in written if not each[0].endswith(".json")] or written
    late = sorted(path for path, modified in written if modified >= last - _CLOCK_TICK_SECONDS)
    if not late:
        return None
    counts = collections.Counter(os.path.splitext(path)[1] for path, _ in written)
    has_first_tasks = min(modified for _, modified in written) <= min(task.ended for task in tasks)
    if max(counts.values()) >= len(tasks) and has_first_tasks:
        return None
    count = counts[os.path.splitext(late[0])[1]]
    left = "is there once" if count == 1 else f"is one of {count:,} such files"
    return (
        f"warning: {os.path.relpath(late[0], workdir)} {left} after {formatting.count(len(tasks), 'task')}, so they "
        "may have overwritten each other's files. Write under {gpuhop.out}, or use --task-dirs [shared-output]"
    )


def _new_results(workdir: str, inputs: Set[str], since: float) -> List[Tuple[str, float]]:
    """Return the results that were written since then, with their times, or none if there is too much to look at."""
    found = []
    folders, entries_left = [(workdir, 0)], _MOST_ENTRIES
    while folders:
        folder, depth = folders.pop()
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            for entry in itertools.islice(listing, entries_left):
                entries_left -= 1
                if entry.name == ".hydra":
                    found.append((f"{entry.path}/config.yaml", os.path.getmtime(f"{entry.path}/config.yaml")))
                elif entry.is_dir(follow_symlinks=False):
                    is_wanted = _OUTPUT_FOLDER.search(entry.name) or entry.stat().st_mtime >= since
                    is_other = _OTHER_FOLDER.match(entry.name) or entry.path in inputs or _is_root(entry.path)
                    if is_wanted and not is_other and depth < _MOST_DEPTH:
                        folders.append((entry.path, depth + 1))
                elif (
                    _RESULT.search(entry.name) and not _BESIDE_A_CHECKPOINT.match(entry.name) and not entry.is_symlink()
                ):
                    found.append((entry.path, entry.stat().st_mtime))
        if not entries_left:
            return []
    return [(path, modified) for path, modified in found if modified >= since]


def _is_root(folder: str) -> bool:
    """Tell whether gpuhop keeps its own jobs there."""
    return os.path.isdir(f"{folder}/jobs") and os.path.isdir(f"{folder}/runners")
