"""`LoggerFiles` finds what loggers have written under a task's output folder, and yields their records."""

import contextlib
import itertools
import os
import re
from collections import deque
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Pattern, Sequence, Set, Tuple, Union

from . import names
from .names import Pairs
from .tensorboard import EventFile
from .text_files import CsvFile, JsonFile, JsonLinesFile, TrainerStateFile
from .wandb_run import RunFile

METRICS_JSON, TRAINER_STATE = "metrics.json", "trainer_state.json"
GLOBS = (METRICS_JSON, f"**/{TRAINER_STATE}", "**/*.csv", "**/*.tsv", "**/*.jsonl", "**/*tfevents*", "**/run-*.wandb")

Reader = Union[EventFile, RunFile, CsvFile, JsonLinesFile, JsonFile]

# The name of each kind's files, and its reader. Where two kinds have the same metric, the later one counts.
_KINDS: Dict[str, Tuple[Pattern[str], Callable[[str], Reader]]] = {
    "tensorboard": (re.compile(r".*tfevents.*(?<!\.profile-empty)"), EventFile),
    "wandb": (re.compile(r"run-.*\.wandb"), RunFile),
    "csv": (re.compile(r".*\.[ct]sv"), CsvFile),
    "jsonl": (re.compile(r".*\.(jsonl|ndjson)"), JsonLinesFile),
    "trainer": (re.compile(re.escape(TRAINER_STATE)), TrainerStateFile),
    "metrics": (re.compile(re.escape(METRICS_JSON)), JsonFile),
}
LOG = "log"  # The kind of source that every file outranks.
PRECEDENCE = (LOG, *_KINDS)
_MOST_ENTRIES = 5000  # The folder may also hold a whole dataset.
_MOST_FILES = 100


class File(NamedTuple):
    """This is one logger's file."""

    kind: str
    path: str
    modified: float
    size: int
    split: str  # Such as "val", where its name or its folder's says that it holds no training metrics.


class LoggerFiles:
    """Each call yields only the records that are new. A file that cannot be read is left, and noted in `fault`."""

    def __init__(self, out: str) -> None:
        self._out = out
        self._readers: Dict[str, Reader] = {}
        self._faulty: Set[str] = set()
        self.fault: Optional[str] = None

    def find(self) -> List[File]:
        """Return the files, the least authoritative first."""
        found = []
        for entry in _walk(self._out):
            kind = next((kind for kind, (pattern, _) in _KINDS.items() if pattern.fullmatch(entry.name)), None)
            with contextlib.suppress(OSError):  # It may just have been deleted.
                if kind and entry.is_file() and (kind != "metrics" or entry.path == f"{self._out}/{METRICS_JSON}"):
                    info = entry.stat()
                    found.append(File(kind, entry.path, info.st_mtime, info.st_size, _split(kind, entry.path)))
        found.sort(key=lambda file: (PRECEDENCE.index(file.kind), file.modified, file.path))
        # Each checkpoint has the whole history so far.
        older_states = [file for file in found if file.kind == "trainer"][:-1]
        return [file for file in found if file not in older_states][-_MOST_FILES:]

    def read(self, has_ended: bool = False) -> Iterator[Tuple[File, Pairs]]:
        """Yield the new records of all files."""
        for file in self.find():
            origin = file._replace(path=TRAINER_STATE) if file.kind == "trainer" else file
            yield from ((origin, pairs) for pairs in self.records(file, has_ended))

    def records(self, file: File, has_ended: bool) -> Iterator[Pairs]:
        """Yield the new records of one file."""
        if file.path in self._faulty:
            return
        key = file.kind if file.kind == "trainer" else file.path
        reader = self._readers[key] = self._readers.get(key) or _KINDS[file.kind][1](file.path)
        if isinstance(reader, TrainerStateFile):
            reader.path = file.path
        try:
            for pairs in filter(None, reader.records(has_ended)):
                yield [(_in_split(name, file.split), value) for name, value in pairs] if file.split else pairs
        except FileNotFoundError:  # An old checkpoint has just been deleted.
            return
        except (OSError, ValueError, RecursionError) as error:
            self._faulty.add(file.path)
            self.fault = f"{file.path} was not read to its end: {getattr(error, 'strerror', None) or error}"


def last_written(out: str) -> float:
    """Return when anything under a task's output folder was last written, or 0."""
    times = [0.0]
    for path in [out, *(entry.path for entry in _walk(out))]:
        with contextlib.suppress(OSError):
            times.append(os.path.getmtime(path))
    return max(times)


def _walk(top: str) -> Iterator["os.DirEntry[str]"]:
    """Yield the entries under a folder, the nearest first. Links to folders are not followed."""
    folders, left = deque([top]), _MOST_ENTRIES
    while folders and left > 0:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in itertools.islice(entries, left):
                left -= 1
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                yield entry


def _split(kind: str, path: str) -> str:
    """Return the split that a file is named for. Keras has the same tags in the folders `train` and `validation`."""
    if kind == "tensorboard":
        words: Sequence[str] = [os.path.basename(os.path.dirname(path))]
    else:
        words = names.words(os.path.basename(path)) if kind in ("csv", "jsonl") else []
    splits = [word for word in words if re.fullmatch(names.SPLIT, word)]
    return splits[0] if len(splits) == 1 and names.split_of(splits[0]) < names.NO_SPLIT else ""


def _in_split(name: str, split: str) -> str:
    is_complete = names.counter_kind(name) or names.split_of(name) != names.NO_SPLIT
    return name if is_complete else f"{split}/{name}"
